"""What a sweep asks of storage that sends no events, and that it still misses nothing."""

import time
from functools import partial
from pathlib import Path

import pytest

from tests.support.events import opening, trainer_row
from tests.support.run_folders import append, put
from tests.support.runs import history, save
from tests.support.storage_calls import counted_calls
from tests.support.waiting import wait_for
from watcher.daemon.reports import RunChanged
from watcher.daemon.roots import Root
from watcher.daemon.scanner.thread import ScanContext, Scanner
from watcher.scan.polling import ROUND_SWEEPS
from watcher.settings import Watch

LATELY, LONG_AGO = time.time() - 3600, time.time() - 30 * 86400
ROWS = {step: history(step) for step in range(10, 111, 10)}
EVENTS = "runs/Dec25_11-58-00_node/events.out.tfevents.1700000000.node.7.0"

pytestmark = pytest.mark.usefixtures("no_events")


class Scanning:
    """The real scanner. This stands where the main loop does, and only takes notes."""

    def __init__(self, pattern):
        self.sweeps, self.steps, self.read_in, self.active = 0, {}, {}, {}
        self.cursors, self.from_start = {}, []
        watch = Watch(path=str(pattern))
        shared = ScanContext(
            watches=[watch],
            interval=0.001,
            inbox=self,
            clock=time,
            cursors=self.cursors,
            active=self.active,
        )
        self.scanner = Scanner(Root(watch, {}, 0.001, time), shared)
        self.at_sweep = lambda: None

    def put(self, scan_report):
        report = scan_report.report
        if isinstance(report, RunChanged):
            name = Path(report.path).name
            self.steps[name], self.read_in[name] = report.found.step, self.sweeps
            self.from_start += [name] * report.from_start
            if name.startswith("live"):
                self.active[report.path] = report.found
        elif not report.unread:
            self.sweeps += 1
            self.at_sweep()
        scan_report.taken()

    def between_sweeps(self, action):
        """Returns the number of the sweep after which it was done."""
        done = []

        def once():
            self.at_sweep = lambda: None
            action()
            done.append(self.sweeps)

        self.at_sweep = once
        return wait_for(lambda: done)[0]

    def sweeps_to_notice(self, change, name, step):
        changed_in = self.between_sweeps(change)
        wait_for(lambda: self.steps.get(name) == step)
        return self.read_in[name] - changed_in + 1

    def __enter__(self):
        self.scanner.start()
        wait_for(lambda: self.sweeps)
        time.sleep(2.1)  # a folder that was only just written is listed once more
        settled = self.sweeps + 5
        wait_for(lambda: self.sweeps > settled)
        return self

    def __exit__(self, *_):
        self.scanner.stop()
        self.scanner.join()


def logged(after, until):
    return b"".join(trainer_row(row) for row in history(until) if row["step"] > after)


def fleet(root, live, ended):
    for n in range(live + ended):
        name, max_steps, at = (
            (f"live-{n}", 999, LATELY) if n < live else (f"old-{n}", 100, LONG_AGO)
        )
        for step in range(10, 101, 10):
            save(root / name, step, rows=ROWS[step], max_steps=max_steps, at=at + step)


@pytest.mark.parametrize("pattern", ["", "*"])
def test_an_idle_sweep_asks_little(tmp_path, pattern):
    fleet(tmp_path, 30, 270)
    for n in range(10):
        put(tmp_path / f"live-{n}" / EVENTS, opening() + logged(0, 100))
        append(tmp_path / f"live-{n + 10}/trainer_log.jsonl", [{"current_steps": 100}], None)
    with Scanning(tmp_path / pattern) as scanning, counted_calls(tmp_path) as calls:
        wait_for(lambda: scanning.sweeps > 2 * ROUND_SWEEPS)
        first = scanning.between_sweeps(calls.clear)
        wait_for(lambda: scanning.sweeps > first + 2 * ROUND_SWEEPS)
        paths = []
        sweeps = scanning.between_sweeps(lambda: paths.extend(calls)) - first
    live, old = (sum(f"/{kind}-" in path for path in paths) / sweeps for kind in ("live", "old"))
    assert live / 30 < 4
    assert old / 270 < 0.3
    assert len(paths) / sweeps - live - old < 5


@pytest.mark.parametrize(("ended", "sweeps"), [(5, 1), (300, 2 * ROUND_SWEEPS)])
def test_a_run_that_was_over_is_noticed_when_it_goes_on(tmp_path, ended, sweeps):
    fleet(tmp_path, 0, ended)
    with Scanning(tmp_path) as scanning:
        changes = {
            ("old-0", 110): lambda: save(tmp_path / "old-0", 110),
            ("old-1", 10): lambda: save(tmp_path / "old-1", 10, rows=history(10, seed=7)),
        }
        for (name, step), change in changes.items():
            assert scanning.sweeps_to_notice(change, name, step) <= sweeps


@pytest.mark.parametrize("pattern", ["", "*"])
def test_what_is_new_or_in_progress_is_noticed_at_the_next_sweep(tmp_path, pattern):
    fleet(tmp_path, 3, 100)
    log = put(tmp_path / "live-1" / EVENTS, opening() + logged(0, 100))
    relaunch = tmp_path / "live-1" / EVENTS.replace("Dec25", "Dec26").replace("00.node", "09.node")
    with Scanning(tmp_path / pattern) as scanning:
        changes = {
            ("fresh", 10): lambda: save(tmp_path / "fresh", 10),
            ("deep", 10): lambda: save(tmp_path / "a/b/deep", 10),
            ("live-0", 110): lambda: save(tmp_path / "live-0", 110),
            ("live-1", 105): lambda: put(log, logged(100, 105), mode="ab"),
            ("live-1", 110): lambda: put(relaunch, opening() + logged(100, 110)),
        }
        for (name, step), change in changes.items():
            assert scanning.sweeps_to_notice(change, name, step) <= 1, name


def test_a_checkpoint_that_is_written_over_is_noticed_in_the_end(tmp_path):
    fleet(tmp_path, 1, 40)
    with Scanning(tmp_path) as scanning:
        for name, rounds in (("live-0", 1), ("old-9", 12)):
            change = partial(save, tmp_path / name, 50, rows=history(50, seed=7))
            assert scanning.sweeps_to_notice(change, name, 50) <= rounds * ROUND_SWEEPS


def test_only_the_scanners_own_thread_drops_a_cursor(tmp_path):
    """Or a read that is under way would put it back, and the run would never be read again."""
    fleet(tmp_path, 1, 0)
    run, cursors = str(tmp_path / "live-0"), []

    def ask_while_the_scanner_is_held():
        scanning.scanner.read_again(run)
        cursors.extend(scanning.cursors)

    with Scanning(tmp_path) as scanning:
        scanning.between_sweeps(ask_while_the_scanner_is_held)
        assert cursors == [run]
        wait_for(lambda: scanning.from_start == ["live-0"] * 2)
