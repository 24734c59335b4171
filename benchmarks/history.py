"""The cost of long histories: `check` on ten times the rows, and 100 new rows in the daemon."""

import json
import math
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from tests.support.daemon import Daemon
from tests.support.runs import state_text

REPEATS = 7
BIN = Path(sys.executable).parent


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


def process_cpu(*command):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode in (0, 1)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def cpu_of(pid):
    return sum(psutil.Process(pid).cpu_times()[:2])


def measure_check(folder):
    file = write(folder / "100k", rows(100_000))
    ours = [process_cpu(BIN / "watcher", "check", file) for _ in range(3)]
    large = write(folder / "1m", rows(1_000_000))
    cost = median(process_cpu(BIN / "watcher", "check", large) for _ in range(3))
    print(f"check, 1,000,000 rows: {cost:.2f} s, {cost / median(ours):.1f}x 100,000 (target: 10x)")


def measure_increment(folder):
    history = rows(100_000 + 100 * REPEATS)

    def save(step, name="gpt"):
        rows_so_far = [row for row in history if row["step"] <= step]
        return write(daemon.runs / name / f"checkpoint-{step}", rows_so_far)

    with Daemon(folder, scan_interval="10s") as daemon:
        save(10_000, "short")
        save(100_000)
        daemon.wait_for_step("gpt", 100_000)
        before = cpu_of(daemon.process.pid)
        for step in range(100_100, history[-1]["step"] + 1, 100):
            file = save(step)
            daemon.wait_for_step("gpt", step)
        cost = (cpu_of(daemon.process.pid) - before) / REPEATS
        with daemon.store() as store:
            query = store.database.query("SELECT length(record) FROM runs ORDER BY path DESC")
    text, parses = file.read_text(), []
    for _ in range(REPEATS):
        start = time.process_time()
        json.loads(text)
        parses.append(time.process_time() - start)
    print(
        f"100 new rows: {cost * 1000:.0f} ms of daemon CPU, {cost / median(parses):.2f}x json.loads"
        " (target: 0.2x)"
    )
    print(f"state of one run: {query[0][0]:,} bytes at 10,000 rows, {query[1][0]:,} at 100,000")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure_check(Path(scratch))
        measure_increment(Path(scratch))
