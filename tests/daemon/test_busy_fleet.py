"""More runs log than can be read at once, so they take turns."""

import time

import pytest

from tests.support.daemon import Stepped
from tests.support.run_folders import T0, append, logged
from tests.support.runs import history
from watcher.scan.schedule import LONGEST_WAIT

RUNS = 120


@pytest.fixture
def rows():
    return iter(history(1000))


def log(daemon, row):
    line = logged(row, at=daemon.clock.time() - T0) | {"max_steps": 9999}
    for n in range(RUNS):
        append(daemon.runs / f"run-{n}/_watcher_log.jsonl", [line], None)
    return row["step"]


def keep_logging(daemon, rows, seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        step, next_row_at = log(daemon, next(rows)), time.monotonic() + 0.25
        daemon.wait_for(lambda at=next_row_at: time.monotonic() > at)
    return step


def wait_until_all_show(daemon, step):
    def have_come():
        daemon.clock.advance(LONGEST_WAIT / 100)
        return {each.run.seen.step for each in daemon.loop.runs.records.values()} == {step}

    daemon.wait_for(have_come)


def test_a_busy_log_that_pauses_is_heard_again_with_no_scan(tmp_path, rows):
    daemon = Stepped(tmp_path, scan_interval="1h", rules={"stall": "off"})
    log(daemon, next(rows))
    with daemon:
        daemon.look()
        wait_until_all_show(daemon, keep_logging(daemon, rows, 3))
        rest_until = daemon.clock.time() + 3 * LONGEST_WAIT
        daemon.wait_for(lambda: daemon.clock.advance(0.5) or daemon.clock.time() > rest_until)
        wait_until_all_show(daemon, log(daemon, next(rows)))
