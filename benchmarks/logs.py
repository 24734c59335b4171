"""The cost of long logs: a million scalars against TensorBoard's own loader, and 500 MB of lines.

Needs the `tensorboard` package. Each figure is the CPU time and peak memory of one whole process.
"""

import json
import math
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import events

SCALARS = 1_000_000
LOG_BYTES = 500_000_000
LOADER = """
import sys
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
count = sum(len(event.summary.value) for event in LegacyEventFileLoader(sys.argv[1]).Load())
assert count >= int(sys.argv[2]), count
"""
READER = """
import sys
from watcher.sources.folders.discovery import find_targets
from watcher.sources.run_reader import read_in_portions
portions = read_in_portions(find_targets(sys.argv[1])[0], None)
count = sum(len(row.values) - 1 for seen, _ in portions for row in seen.live_rows)
assert count == int(sys.argv[2]), count
"""


def rows():
    dice = random.Random(0)
    for step in range(1, sys.maxsize):
        loss = 1 + 2 * math.exp(-step / 100_000) + dice.gauss(0, 0.03)
        gradient = dice.lognormvariate(0, 0.2)
        yield {"step": step, "loss": loss, "grad_norm": gradient, "learning_rate": 1e-3 / step}


def cost(*arguments):
    """Seconds of CPU, and megabytes."""
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def measure_events(folder, name, per_row, encode):
    path = events.write(folder / name, b"", 0)
    with path.open("ab") as file:
        for _, row in zip(range(SCALARS // per_row), rows(), strict=False):
            file.write(encode(row))
    theirs, _ = cost("-c", LOADER, path, SCALARS)
    ours, memory = cost("-c", READER, path, SCALARS)
    judging, judging_memory = cost("-m", "watcher", "check", path)
    print(
        f"{SCALARS:,} scalars, {name}: read in {ours:.1f} s and {memory:.0f} MB (target 200);"
        f" TensorBoard's loader {theirs:.1f} s, so {theirs / ours:.1f}x (target 3x);"
        f" check {judging:.1f} s and {judging_memory:.0f} MB"
    )


def measure_lines(folder):
    path = folder / "trainer_log.jsonl"
    with path.open("w") as file:
        size = 0
        for row in rows():
            progress = {"current_steps": row.pop("step"), "total_steps": 10**8, "epoch": 0.5}
            size += file.write(json.dumps(progress | row | {"note": "x" * 300}) + "\n")
            if size >= LOG_BYTES:
                break
    seconds, memory = cost("-m", "watcher", "check", path)
    print(f"check, {size / 1e6:.0f} MB of lines: {seconds:.1f} s and {memory:.0f} MB (target 200)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure_events(Path(scratch), "four a step as from Trainer", 4, events.trainer_row)
        measure_events(
            Path(scratch),
            "one a step",
            1,
            lambda row: events.scalars(row["step"], {"loss": row["loss"]}),
        )
        measure_lines(Path(scratch))
