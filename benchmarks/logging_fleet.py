"""The real daemon, at its default settings, on runs that each log a row a second.

The argument is the number of runs: 1,000 by default.
"""

import random
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.measuring import (
    at_most,
    cpu_of,
    exit_status,
    scaled,
)
from tests.support.daemon import Daemon
from tests.support.run_folders import T0, append, event, logged
from tests.support.waiting import wait_for
from watcher.model.snapshot import CALLBACK_LOG

EARLIER_ROWS = 1000  # enough to fill the curves
WARM_UP, WINDOW = 5, max(10, scaled(60))
MAX_STEPS = {"max_steps": 1_000_000}

rng = random.Random(0)


def line(step, at):
    """As WatcherCallback logs it."""
    loss = round(1 + 20 / (step + 10) ** 0.5 + rng.gauss(0, 0.01), 4)
    row = {"step": step, "loss": loss, "grad_norm": rng.gauss(1, 0.05), "learning_rate": 1e-4}
    return logged({**row, "epoch": step / 1e6}, at=at) | MAX_STEPS


def log_for(logs, first_step, seconds):
    """Each run writes at its own moment of the second."""
    start = time.monotonic()
    for second in range(seconds):
        for n, log in enumerate(logs):
            time.sleep(max(0, start + second + n / len(logs) - time.monotonic()))
            append(log, [line(first_step + second, time.time() - T0)], None)
    return time.monotonic() - start


def measure(folder, count, **options):
    daemon = Daemon(folder, scan_interval="10s", **options)
    logs = [daemon.runs / f"run-{n:03}" / CALLBACK_LOG for n in range(count)]
    began = time.time() - T0 - EARLIER_ROWS
    lines = [event("start", 0, began) | MAX_STEPS]
    lines += [line(step, began + step) for step in range(1, EARLIER_ROWS + 1)]
    for log in logs:
        append(log, lines, None)
    with daemon, daemon.store() as store:
        wait_for(lambda: store.health().swept_at, timeout=600)
        process = psutil.Process(daemon.process.pid)
        log_for(logs, EARLIER_ROWS + 1, WARM_UP)
        cpu, written = cpu_of(process.pid), process.io_counters().write_chars
        seconds = log_for(logs, EARLIER_ROWS + WARM_UP + 1, WINDOW)
        share = (cpu_of(process.pid) - cpu) / seconds
        last = EARLIER_ROWS + WARM_UP + WINDOW
        wait_for(lambda: {each.step for each in store.runs()} == {last})
        each_row = (process.io_counters().write_chars - written) / (count * WINDOW)
        memory = process.memory_info().rss / 1e6
    print(f"{count} runs that log a row a second, {len(daemon.alerts())} alerts, {memory:.0f} MB")
    at_most(15, 100 * share, "%", "of a core")
    at_most(2, each_row / 1000, " kB", "written for each row")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else scaled(1000))
    sys.exit(exit_status())
