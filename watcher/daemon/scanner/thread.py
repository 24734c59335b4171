"""The thread that does all the file I/O of one watched path, as its schedule comes due."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from queue import Empty, SimpleQueue

import structlog

from watcher.daemon.reports import RunChanged, ScanDone, ScanReport
from watcher.daemon.roots import Root
from watcher.daemon.scanner.claims import Claims
from watcher.daemon.scanner.context import ScanContext
from watcher.daemon.scanner.reads import Reads
from watcher.daemon.scanner.runs import ScannedRuns
from watcher.files.content import status_of
from watcher.files.names import EXIT_RECORD
from watcher.jobs.probes.disk import DiskProbe
from watcher.jobs.tracker import Jobs
from watcher.model.disk import Disk
from watcher.model.job import JobState
from watcher.model.paths import fixed_part
from watcher.model.snapshot import Snapshot
from watcher.rules import disk_space
from watcher.scan.discovery import Finder
from watcher.scan.events import Event
from watcher.scan.schedule import Look, Schedule

_REPORTS_AHEAD = 64  # bounds the snapshots in memory when the main loop is the slower
_TURN = 0.05  # events are taken in batches this far apart, also during a scan
_READ_AT_ONCE = 16  # more new runs than these are a backlog, which known runs' alerts pass
_LEAST_READING = 2.0  # seconds that a scan spends on the backlog before it reports

log = structlog.get_logger()


class Scanner(threading.Thread):
    def __init__(self, root: Root, shared: ScanContext) -> None:
        super().__init__(name="scanner", daemon=True)
        self._root, self._shared, self._clock = root, shared, shared.clock
        self._watch = watch = root.watch
        self._tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()  # from other threads
        self._room = threading.Semaphore(_REPORTS_AHEAD)
        self._stopping = threading.Event()
        self._schedule = schedule = Schedule(shared.interval, shared.budget, shared.clock)
        self._finder = Finder(watch.path, watch.layout, self._answered, shared.clock)
        self._claims = Claims(watch, shared.watches, shared.claims)
        self._jobs = Jobs(
            watch, shared.probes, shared.slurm_jobs, shared.clock, self._has_exit_record
        )
        self._reads = Reads(watch, shared, schedule, self._jobs, self._report, self._tasks.put)
        self._runs = ScannedRuns(self._finder, schedule, self._claims, self._reads, self._hear)
        self._disks = DiskProbe()
        self._scan: Iterator[None] | None = None  # the rest of the one under way
        self._last_event_at = 0.0
        self._looks_asked = self._looks_heard = self._looks_done = 0
        self._failing = self._awaits_reads = self._inspect_all = False
        schedule.add(Look.SCAN, watch.path)

    def stop(self) -> None:
        self._stopping.set()
        self._tasks.put(lambda: None)

    def look_now(self) -> None:
        """Ask for a scan that inspects every run. Call it from the loop's thread."""
        self._looks_asked += 1
        self._tasks.put(partial(self._scan_everything, self._looks_asked))

    @property
    def is_looking(self) -> bool:
        """Whether the loop has yet to take the end of a scan that it asked for."""
        return self._looks_done < self._looks_asked

    def read_again(self, path: str) -> None:
        """Have the run read anew, if it is there. Call it from any thread."""
        self._tasks.put(partial(self._reads.start_over, path))

    def run(self) -> None:
        while not self._stopping.is_set():
            try:
                self._wait()
                self._take_turn()
            except Exception:  # if it lasts, the lack of reports raises an alert
                log.exception("scan failed", watch=self._watch.path)
                self._scan, self._failing = None, True
                self._scan_at_once()
                self._stopping.wait(self._shared.interval)
        self._runs.close()

    def _hear(self, event: Event | None) -> None:
        """Pass on a file event from watchdog's thread. `None` means that events were lost."""
        self._tasks.put(partial(self._take_event, event) if event else self._scan_everything)

    def _take_event(self, event: Event) -> None:
        self._last_event_at = self._clock.monotonic()
        self._runs.hear(event)

    def _scan_everything(self, look: int = 0) -> None:
        self._looks_heard, self._inspect_all = max(look, self._looks_heard), True
        self._scan_at_once()

    def _scan_at_once(self) -> None:
        self._schedule.add(Look.SCAN, self._watch.path)

    def _answered(self) -> None:
        """Note that the storage has answered, and so is not hung, however long a scan takes."""
        if not self._failing:
            self._root.heard_at = self._clock.monotonic()

    def _wait(self) -> None:
        """Wait until a look is due or another thread has a task, and do all such tasks."""
        clock, due = self._clock, 0.0 if self._scan else self._schedule.next_at()
        self._stopping.wait(max(0.0, min(due, self._last_event_at + _TURN) - clock.monotonic()))
        with suppress(Empty):
            task = self._tasks.get(timeout=max(0.0, due - clock.monotonic()))
            while True:
                task()
                task = self._tasks.get_nowait()

    def _take_turn(self) -> None:
        """Do what is due, and then the scan for as long again, so that neither starves."""
        schedule, began = self._schedule, self._clock.monotonic()
        self._runs.look_at_due(self._stopping.is_set)
        self._plan_search()
        if schedule.take(Look.SEARCH):
            self._search()
        if self._awaits_reads and not (self._reads.under_way or self._scan):
            self._awaits_reads = False
            self._scan_at_once()
        if self._scan is None and schedule.take(Look.SCAN):
            self._scan = self._scan_steps()
        now = self._clock.monotonic()
        until = now + max(_TURN, now - began)
        for _ in self._scan or ():
            if self._clock.monotonic() > until or self._stopping.is_set():
                return
        self._scan = None
        self._plan_search()

    def _plan_search(self) -> None:
        if self._schedule.waiting(Look.CHANGED_PLACE) or self._finder.listings.outdated:
            self._schedule.places_changed(self._watch.path)

    def _search(self) -> None:
        """Look for runs that have come or gone."""
        schedule, finder, began = self._schedule, self._finder, self._clock.monotonic()
        for path in schedule.take(Look.CHANGED_PLACE):
            self._runs.check_place(path)
        if finder.listings.outdated:
            mine, lost = self._claims.mine, finder.tree.lost
            due = self._runs.locate()
            self._add_by_age(Look.BACKLOG if len(due) > _READ_AT_ONCE else Look.INSPECT, due)
            is_loss = not mine <= self._claims.mine or lost != finder.tree.lost
            if self._scan is None and (is_loss or schedule.waiting(Look.BACKLOG)):
                self._scan_at_once()
        schedule.searched(began)

    def _add_by_age(self, look: Look, runs: Iterable[str]) -> None:
        """Make the looks due at once, and the run that changed last the most overdue."""
        for run in runs:
            listing = self._finder.listings.cached(run)
            self._schedule.add(look, run, -abs(listing.changed_at) if listing else 0.0)

    def _scan_steps(self) -> Iterator[None]:
        """Make one scan, and yield wherever it can be put aside."""
        schedule, runs, interval = self._schedule, self._runs, self._shared.interval
        began, looks_heard = self._clock.monotonic(), self._looks_heard
        inspect_all, self._inspect_all = self._inspect_all, False
        schedule.begin_scan()
        # First, so that a process that ends cleanly in between is not taken for dead.
        jobs = self._jobs.look(self._active(), self._answered)
        yield from self._check_places(inspect_all=inspect_all)
        active = self._active()
        for run, inspect in schedule.routine(self._claims.mine, active):
            deep = inspect or self._is_near_alert(run, active.get(run), jobs.get(run), began)
            if deep or run not in schedule.waiting(Look.GLANCE):  # else it has a turn already
                runs.look(run, Look.INSPECT if deep else Look.GLANCE, in_progress=run in active)
            yield
        runs.release_all_but(active)
        cost = self._clock.monotonic() - began
        until = began + cost + max(interval, cost, _LEAST_READING)
        while self._clock.monotonic() < until and (first := schedule.take(Look.BACKLOG, 1)):
            runs.look(first[0], Look.INSPECT)
            yield
        if self._finder.listings.outdated:
            self._search()
        runs.look_at_due(self._stopping.is_set)

        unread, tree = self._unread(), self._finder.tree
        self._awaits_reads, self._failing = bool(unread), False
        schedule.scanned(self._watch.path, began, cost)
        self._report(
            ScanDone(
                watch=self._watch.path,
                began=began,
                runs=self._claims.mine,
                unread=unread,
                roots=tree.roots,
                lost=tree.lost,
                tidied=self._tidied(),
                absent=not tree.roots and _is_absent(self._watch.path),
                jobs=jobs,
                disks=self._measure_disks(),
            ),
            looks_done=0 if unread else looks_heard,
        )

    def _is_near_alert(
        self, run: str, seen: Snapshot | None, job: JobState | None, now: float
    ) -> bool:
        """Return whether an alert is so near that any file might show it to be needless."""
        if seen and seen.saving:
            return True
        stalls_at = self._root.stalls_at.get(run)
        return stalls_at is not None and (stalls_at <= now or bool(job and job.over))

    def _check_places(self, *, inspect_all: bool) -> Iterator[None]:
        listings, places = self._finder.listings, self._runs.places_due()
        if inspect_all:
            places += listings.known
            self._add_by_age(Look.BACKLOG, self._claims.mine)
        for path in places:
            self._runs.check_place(path)
            yield
        listings.outdated |= self._claims.any_released()
        self._search()

    def _unread(self) -> frozenset[str]:
        waiting = self._schedule.waiting
        return self._claims.mine & {
            *waiting(Look.BACKLOG),
            *waiting(Look.LONG_READ),
            *self._reads.under_way,
        }

    def _has_exit_record(self, run: str) -> bool:
        listing = self._finder.listings.cached(run)
        return listing is None or EXIT_RECORD in listing.named

    def _active(self) -> dict[str, Snapshot]:
        mine = self._claims.mine
        return {run: seen for run, seen in self._shared.active.copy().items() if run in mine}

    def _measure_disks(self) -> dict[str, Disk]:
        if not disk_space.RULE.of(self._watch.rules).enabled:
            return {}
        active = self._active().items()
        newest = {run: seen.checkpoints[-1] for run, seen in active if seen.checkpoints}
        return self._disks.measure(newest, self._answered)

    def _tidied(self) -> set[str]:
        """Return the roots that were deleted, not unmounted: what lay above keeps its device."""
        known = self._root.known.copy()
        gone = known.keys() - self._finder.tree.roots.keys()
        if not gone or not status_of(fixed_part(self._watch.path)):
            return set()
        tidied = set()
        for root in gone:
            above = next(filter(None, map(status_of, PurePath(root).parents)), None)
            if above and above.st_dev == known[root] and _is_absent(root):
                tidied.add(root)
            self._answered()
        return tidied

    def _report(self, report: RunChanged | ScanDone, looks_done: int = 0) -> None:
        while not self._stopping.is_set():
            if self._room.acquire(timeout=1):
                self._shared.inbox.put(ScanReport(report, partial(self._taken, looks_done)))
                return

    def _taken(self, looks_done: int) -> bool:
        self._looks_done = max(self._looks_done, looks_done)
        self._room.release()
        return not self._stopping.is_set()


def _is_absent(path: str) -> bool:
    """Return whether the path does not exist, as opposed to being forbidden."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
