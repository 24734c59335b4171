"""What 100 new rows on a long history cost the daemon."""

import json
import math
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.measuring import (
    at_most,
    cpu_of,
    exit_status,
    scaled,
)
from tests.support.daemon import Daemon
from tests.support.runs import state_text

ROWS, REPEATS = scaled(100_000), 7


def rows(count):
    rng, history = random.Random(0), []
    for step in range(1, count + 1):
        level = 1 + 2 * math.exp(-step / 10_000)
        row = {"epoch": step / 40_000, "step": step}
        loss, gradient = level + rng.gauss(0, 0.03), rng.lognormvariate(0, 0.2)
        history.append(row | {"loss": loss, "grad_norm": gradient, "learning_rate": 1e-3 / step})
        if step % 1000 == 0:
            history.append(row | {"eval_loss": level, "eval_runtime": 30.0})
    return history


def write(folder, history):
    """In place, as Trainer does, so the daemon also finds the file empty or half written."""
    folder.mkdir(parents=True)
    with (folder / "trainer_state.json").open("w") as file:
        file.write(state_text(history, max_steps=10**7))
    return folder / "trainer_state.json"


def measure_increment(folder):
    history = rows(ROWS + 100 * REPEATS)

    def save(step, name="gpt"):
        rows_so_far = [row for row in history if row["step"] <= step]
        return write(daemon.runs / name / f"checkpoint-{step}", rows_so_far)

    with Daemon(folder, scan_interval="10s") as daemon:
        save(ROWS // 10, "short")
        save(ROWS)
        daemon.wait_for_step("gpt", ROWS)
        before = cpu_of(daemon.process.pid)
        for step in range(ROWS + 100, history[-1]["step"] + 1, 100):
            file = save(step)
            daemon.wait_for_step("gpt", step)
        seconds = (cpu_of(daemon.process.pid) - before) / REPEATS
        with daemon.store() as store:
            query = "SELECT length(snapshot) FROM snapshots ORDER BY path"
            (long,), (short,) = store.database.query(query)
    text, parses = file.read_text(), []
    for _ in range(REPEATS):
        start = time.process_time()
        json.loads(text)
        parses.append(time.process_time() - start)
    print(f"100 new rows on {ROWS:,}: {seconds * 1000:.0f} ms")
    at_most(0.2, seconds / median(parses), "x", "against `json.loads` of the file")
    print(f"  its snapshot: {long:,} bytes; {short:,} with a tenth of the rows")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure_increment(Path(scratch))
    sys.exit(exit_status())
