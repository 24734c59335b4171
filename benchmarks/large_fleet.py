"""The real daemon, at its default settings, on 10,000 runs of which 100 are in progress.

The argument is the watched path: `runs` (the default) or `runs/*`.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.fleet import busy_percent, time_alerts
from benchmarks.measuring import (
    at_most,
    cpu_of,
    exit_status,
    megabytes_of,
    scaled,
)
from tests.support.daemon import Daemon
from tests.support.loopback import confine
from tests.support.runs import save
from tests.support.servers import SlackServer

RUNS, IN_PROGRESS = scaled(10_000), max(3, scaled(100))


def build(root):
    now = time.time()
    for numbers, ago, max_steps in (
        (range(IN_PROGRESS), 0, 9999),
        (range(IN_PROGRESS, RUNS), 86400, 300),
    ):
        first, *others = (root / f"run-{n:04}" for n in numbers)
        for step in (100, 200, 300):  # a save every hour
            save(first, step, max_steps=max_steps, at=now - ago - (300 - step) * 36)
        for run in others:
            shutil.copytree(first, run)  # with its times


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
            print(f"{RUNS:,} runs under {watch}")
            at_most(30, cpu_of(daemon.process.pid), " s", "the first read")
            time.sleep(15)
            at_most(1, busy_percent(daemon), "%", "idle, of a core")
            at_most(140, megabytes_of(daemon.process.pid), " MB", "memory")
            time_alerts(daemon, IN_PROGRESS, {"Slack": slack})


if __name__ == "__main__":
    confine()
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), sys.argv[1] if sys.argv[1:] else "runs")
    sys.exit(exit_status())
