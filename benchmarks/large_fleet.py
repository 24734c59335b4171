"""The real daemon, at its default settings, on 10,000 runs of which 100 are in progress.

The argument is the watched path: `runs` (the default) or `runs/*`.
"""

import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.fleet import busy_share, latencies
from benchmarks.history import cpu_of
from tests.support.daemon import Daemon
from tests.support.loopback import confine
from tests.support.runs import history, save
from tests.support.servers import SlackServer

RUNS, IN_PROGRESS = 10_000, 100


def build(root):
    histories, now = {step: history(step) for step in (100, 200, 300)}, time.time()
    for n in range(RUNS):
        ago, max_steps = (0, 9999) if n < IN_PROGRESS else (86400, 300)
        for step, rows in histories.items():
            at = now - ago - (300 - step) * 36  # a save every hour
            save(root / f"run-{n:04}", step, rows=rows, max_steps=max_steps, at=at)


def measure(folder, watch):
    with SlackServer() as slack:
        environment = {"TEST_SLACK_PORT": str(slack.port)}
        daemon = Daemon(
            folder, watch=watch, scan_interval="10s", notify=slack.url, environment=environment
        )
        build(daemon.runs)
        with daemon, daemon.store() as store:
            while store.database.query("SELECT count(*) FROM statuses") != [(RUNS,)]:
                assert daemon.process.poll() is None
                time.sleep(1)
            process = psutil.Process(daemon.process.pid)
            print(f"{RUNS} runs under {watch}: first read {cpu_of(process.pid):.0f} s of CPU")
            time.sleep(15)
            print(f"  idle: {busy_share(daemon):.2%} of a core (target: 2%)")
            print(f"  {process.memory_info().rss / 1e6:.0f} MB (target: 200 MB)")
            waits = latencies(daemon, IN_PROGRESS, {"Slack": slack})["Slack"]
            print(f"  file to Slack: worst of {len(waits)}, {waits[-1]:.2f} s (target: 1 s)")


if __name__ == "__main__":
    confine()
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), sys.argv[1] if sys.argv[1:] else "runs")
