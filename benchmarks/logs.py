"""The cost of long logs: a million scalars against TensorBoard's own loader, and 500 MB of lines.

Needs the `tensorboard` package. Each figure is the CPU time and peak memory of one whole process.
"""

import json
import math
import random
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import (
    at_least,
    at_most,
    cost,
    cpu_of,
    exit_status,
    scaled,
)
from tests.support import events
from tests.support.daemon import Daemon
from tests.support.runs import save
from tests.support.waiting import wait_for

SCALARS = scaled(1_000_000)
LOG_BYTES = scaled(500_000_000)
LOADER = """
import sys
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
count = sum(len(event.summary.value) for event in LegacyEventFileLoader(sys.argv[1]).Load())
assert count >= int(sys.argv[2]), count
"""
READER = """
import sys
from watcher.scan.discovery import find_targets
from watcher.history.run_reader import read_rows
count = 0
class Counter:
    def clear(self):
        pass
    def add(self, batch, max_steps):
        global count
        count += sum(len(row.values) - 1 for row in batch.live_rows)
read_rows(find_targets(sys.argv[1])[0], None, Counter())
assert count == int(sys.argv[2]), count
"""


def rows():
    dice = random.Random(0)
    for step in range(1, sys.maxsize):
        loss = 1 + 2 * math.exp(-step / 100_000) + dice.gauss(0, 0.03)
        gradient = dice.lognormvariate(0, 0.2)
        yield {"step": step, "loss": loss, "grad_norm": gradient, "learning_rate": 1e-3 / step}


def measure_events(folder, name, per_row, encode):
    path = events.write(folder / name, b"", 0)
    with path.open("ab") as file:
        for _, row in zip(range(SCALARS // per_row), rows(), strict=False):
            file.write(encode(row))
    theirs, _ = cost(sys.executable, "-c", LOADER, path, SCALARS)
    ours, memory = cost(sys.executable, "-c", READER, path, SCALARS)
    print(f"{SCALARS:,} scalars, {name}: {ours:.1f} s; TensorBoard's loader {theirs:.1f} s")
    at_least(3, theirs / ours, "x", "as fast as the loader")
    at_most(200, memory, " MB", "memory")


def factory_line(row):
    step = row["step"]
    clock = f"{step // 3600}:{step // 60 % 60:02}:{step % 60:02}"
    progress = {"current_steps": step, "total_steps": 10**8, "percentage": round(step / 1e6, 2)}
    figures = {"loss": round(row["loss"], 4), "lr": row["learning_rate"], "epoch": step / 1e6}
    speed = {"throughput": 3173.11, "total_tokens": step * 4096}
    times = {"elapsed_time": clock, "remaining_time": "12 days, 1:02:03"}
    return json.dumps(progress | figures | speed | times) + "\n"


def measure_first_read(folder):
    """While the daemon reads the long log, other runs go NaN one after another."""
    path, size, step = folder / "long/trainer_log.jsonl", 0, 0
    path.parent.mkdir()
    with path.open("w") as file:
        for row in rows():
            size, step = size + file.write(factory_line(row)), row["step"]
            if size >= LOG_BYTES:
                break
    delays = []
    with Daemon(folder, scan_interval="10s") as daemon:
        path.parent.rename(daemon.runs / "long")
        while daemon.status("long") is None:
            name, began = f"other-{len(delays)}", time.monotonic()
            save(daemon.runs / name, 50, nan_at=40)
            wait_for(lambda: any(f"{name}:" in title for title in daemon.alerts()))  # noqa: B023
            delays.append(time.monotonic() - began)
            time.sleep(3)
        assert daemon.status("long").step == step
        seconds = cpu_of(daemon.process.pid)
        status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    memory = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    print(f"the daemon's first read of {size / 1e6:.0f} MB, {step:,} lines")
    at_most(54, seconds, " s", "time")
    at_most(200, memory, " MB", "memory")
    at_most(1, max(delays), " s", f"the slowest of {len(delays)} alerts of other runs meanwhile")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure_events(Path(scratch), "four a step as from Trainer", 4, events.trainer_row)
        measure_events(
            Path(scratch),
            "one a step",
            1,
            lambda row: events.scalars(row["step"], {"loss": row["loss"]}),
        )
        measure_first_read(Path(scratch))
    sys.exit(exit_status())
