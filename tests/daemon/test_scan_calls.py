"""What a scan asks of storage that sends no events, and that it still misses nothing."""

import time
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import pytest

from tests.support.clocks import StillClock
from tests.support.events import opening, trainer_row
from tests.support.run_folders import append, put
from tests.support.runs import history, save
from tests.support.storage_calls import counted_calls
from tests.support.weights import save_with, weights
from watcher.daemon.reports import RunChanged
from watcher.daemon.roots import Root
from watcher.daemon.scanner.context import ScanContext
from watcher.daemon.scanner.thread import Scanner
from watcher.scan.schedule import ROUND_SCANS
from watcher.settings import Watch

INTERVAL = 1
LATELY, LONG_AGO = time.time() - 3600, time.time() - 30 * 86400
ROWS = {step: history(step) for step in range(10, 111, 10)}
EVENTS = "runs/Dec25_11-58-00_node/events.out.tfevents.1700000000.node.7.0"

pytestmark = pytest.mark.usefixtures("no_events")


class Scanning:
    """The real scanner, one scan at a time. This stands where the main loop does."""

    def __init__(self, pattern):
        self.clock, self.reports, self.snapshots, self.active = StillClock(), SimpleQueue(), {}, {}
        self.reads = []
        watch = Watch(path=str(pattern))
        shared = ScanContext(
            watches=[watch],
            interval=INTERVAL,
            inbox=self.reports,
            clock=self.clock,
            snapshot_of=self.snapshots.get,
            active=self.active,
        )
        self.scanner = Scanner(Root(watch, {}, INTERVAL, self.clock), shared)

    def scan(self, count=1):
        for _ in range(count):
            self.clock.now += INTERVAL
            self.scanner.read_again("")  # only to wake it
            self._take_reports()

    def _take_reports(self):
        while True:
            sent = self.reports.get(timeout=60)
            sent.taken()
            if not isinstance(report := sent.report, RunChanged):
                return
            self.reads.append(name := Path(report.path).name)
            self.snapshots[report.path] = report.snapshot
            if name.startswith("live"):
                self.active[report.path] = report.snapshot

    def scans_to_notice(self, change, name, step):
        def is_noticed():
            return any(Path(at).name == name and s.step == step for at, s in self.snapshots.items())

        change()
        for scans in range(1, 1000):
            self.scan()
            if is_noticed():
                return scans
        raise AssertionError(f"step {step} of {name} was never noticed")

    def __enter__(self):
        self.scanner.start()
        self._take_reports()
        self.scan(8)  # a folder that was only just written is listed once more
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
def test_an_idle_scan_asks_little(tmp_path, pattern):
    fleet(tmp_path, 30, 270)
    for n in range(10):
        put(tmp_path / f"live-{n}" / EVENTS, opening() + logged(0, 100))
        append(tmp_path / f"live-{n + 10}/trainer_log.jsonl", [{"current_steps": 100}], None)
    with Scanning(tmp_path / pattern) as scanning, counted_calls(tmp_path) as paths:
        scanning.scan(ROUND_SCANS)
        paths.clear()
        scanning.scan(scans := 2 * ROUND_SCANS)
    live, old = (sum(f"/{kind}-" in path for path in paths) / scans for kind in ("live", "old"))
    assert live / 30 < 4
    assert old / 270 < 0.3
    assert len(paths) / scans - live - old < 5


@pytest.mark.parametrize(("ended", "scans"), [(5, 1), (300, 2 * ROUND_SCANS)])
def test_a_run_that_was_over_is_noticed_when_it_goes_on(tmp_path, ended, scans):
    fleet(tmp_path, 0, ended)
    with Scanning(tmp_path) as scanning:
        changes = {
            ("old-0", 110): lambda: save(tmp_path / "old-0", 110),
            ("old-1", 10): lambda: save(tmp_path / "old-1", 10, rows=history(10, seed=7)),
        }
        for (name, step), change in changes.items():
            assert scanning.scans_to_notice(change, name, step) <= scans


@pytest.mark.parametrize("pattern", ["", "*"])
def test_what_is_new_or_in_progress_is_noticed_at_the_next_scan(tmp_path, pattern):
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
            assert scanning.scans_to_notice(change, name, step) <= 1, name


def test_a_checkpoint_that_is_written_over_is_noticed_in_the_end(tmp_path):
    fleet(tmp_path, 1, 40)
    with Scanning(tmp_path) as scanning:
        for name, rounds in (("live-0", 1), ("old-9", 12)):
            change = partial(save, tmp_path / name, 50, rows=history(50, seed=7))
            assert scanning.scans_to_notice(change, name, 50) <= rounds * ROUND_SCANS


def test_a_run_is_read_again_from_what_the_loop_has_of_it(tmp_path):
    fleet(tmp_path, 1, 0)
    run = str(tmp_path / "live-0")
    with Scanning(tmp_path) as scanning:
        before = scanning.snapshots.pop(run)
        scanning.scanner.read_again(run)
        scanning.scan()
    assert scanning.snapshots[run].revision.cache != before.revision.cache


def test_young_weights_are_listed_again_without_a_read(tmp_path):
    folder = save_with(tmp_path / "live", 100)
    with Scanning(tmp_path) as scanning:
        assert scanning.reads == ["live"]
        (folder / "model.safetensors").write_bytes(weights(float("nan")))
        scanning.scan(ROUND_SCANS)
    assert scanning.snapshots[str(folder.parent)].checkpoints[-1].integrity == "bad"
