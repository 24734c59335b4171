"""What a scanner does when: file events and retries at once, and sweeps in between."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from queue import Empty, SimpleQueue

import structlog
from msgspec import Struct, field

from watcher.daemon.reports import Inbox, RunChanged, ScanReport, SweepDone
from watcher.daemon.roots import Root
from watcher.daemon.scanner.claims import Claims
from watcher.daemon.scanner.pacing import Budget, Pacer
from watcher.daemon.scanner.reads import Reads
from watcher.daemon.scanner.runs import ScannedRuns
from watcher.files.content import status_of
from watcher.jobs.probes.disk import DiskProbe
from watcher.jobs.probes.host import Probes
from watcher.jobs.tracker import Jobs
from watcher.model.clock import Clock
from watcher.model.disk import Disk
from watcher.model.job import JobState, SlurmJob
from watcher.model.observation import Observation
from watcher.model.paths import fixed_part
from watcher.rules import disk_space
from watcher.scan.discovery import Finder
from watcher.scan.events import Event
from watcher.scan.polling import Poller
from watcher.settings import Watch

_REPORTS_AHEAD = 8  # bounds the rows in memory when the main loop is the slower
_TURN = 0.05  # events are taken in batches this far apart, also during a sweep
_SEARCH_SPACING = 3  # searching for new runs between sweeps takes at most a quarter of the time
_READ_AT_ONCE = 16  # more new runs than these wait in line, so that known runs' alerts do not
_LONG_READS = 4  # at a time, each in a thread
_LEAST_READING = 2.0  # seconds that a sweep spends on that line before it reports

log = structlog.get_logger()


class ScanContext(Struct, kw_only=True):
    """What the scanners of one config have in common. Single dict operations need no lock."""

    watches: list[Watch]
    interval: float
    inbox: Inbox
    clock: Clock
    snapshot_of: Callable[[str], Observation | None]  # the latest that the main loop has
    probes: Probes = field(default_factory=Probes)
    claims: dict[str, str] = {}  # run: watched path; symlinks can lead several to one run
    active: dict[str, Observation]  # kept by the main loop: the runs in progress
    slurm_jobs: dict[str, SlurmJob] = {}  # by run, as stored
    budget: Budget = field(default_factory=Budget)


class Scanner(threading.Thread):
    def __init__(self, root: Root, shared: ScanContext) -> None:
        super().__init__(name="scanner", daemon=True)
        self._root, self._shared, self._clock = root, shared, shared.clock
        self._looks_asked = self._looks_begun = self._looks_done = 0
        self._watch = watch = root.watch
        self._wakes: SimpleQueue[Event | str | None] = SimpleQueue()
        self._room = threading.Semaphore(_REPORTS_AHEAD)
        self._stopping = threading.Event()
        self._finder = finder = Finder(watch.path, watch.layout, self._answered)
        self._poller = Poller(finder, shared.interval)
        self._claims = claims = Claims(watch, shared.watches, shared.claims)
        self._jobs = Jobs(watch, shared.probes, shared.slurm_jobs, shared.clock)
        self._reads = reads = Reads(
            watch, shared.snapshot_of, self._jobs, shared.clock, self._report
        )
        self._pacer = Pacer(shared.budget)
        self._runs = ScannedRuns(finder, self._poller, claims, reads, self._pacer, self._wakes.put)
        self._disks = DiskProbe()
        self._in_line: dict[str, None] = {}  # runs to inspect, from the last to the first
        self._sweep: Iterator[None] | None = None
        self._sweep_at = self._search_at = self._woken_at = 0.0
        self._failing = self._events_lost = self._left_unread = False

    def stop(self) -> None:
        self._stopping.set()
        self._wakes.put(None)

    def look_now(self) -> None:
        """Ask for a scan that inspects every run. Call it from the loop's thread."""
        self._looks_asked += 1
        self._wakes.put(None)

    @property
    def is_looking(self) -> bool:
        """Whether the loop has yet to take the end of a scan that it asked for."""
        return self._looks_done < self._looks_asked

    def read_again(self, path: str) -> None:
        """Drop the run's cursor, and read it from its start if it is there. From any thread."""
        self._wakes.put(path)

    def run(self) -> None:
        while not self._stopping.is_set():
            try:
                self._wait()
                self._take_turn()
            except Exception:  # if it lasts, the lack of reports raises an alert
                log.exception("sweep failed", watch=self._watch.path)
                self._sweep, self._sweep_at, self._failing = None, 0.0, True
                self._stopping.wait(self._shared.interval)
        self._runs.close()

    def _answered(self) -> None:
        """Storage that answers is not hung, however long a sweep takes."""
        if not self._failing:
            self._root.heard_at = self._clock.monotonic()

    def _wait(self) -> None:
        """Until something is due, or an event comes."""
        times = [0.0 if self._sweep or self._runs.changed else self._sweep_at]
        times += [at for at in (self._reads.next_at(), self._pacer.next_at()) if at is not None]
        if self._runs.changed_places or self._finder.listings.outdated:
            times.append(self._search_at)
        due = min(times)
        self._stopping.wait(max(0.0, min(due, self._woken_at + _TURN) - self._clock.monotonic()))
        with suppress(Empty):
            woken = self._wakes.get(timeout=max(0.0, due - self._clock.monotonic()))
            self._woken_at = self._clock.monotonic()
            while True:
                if isinstance(woken, Event):
                    self._runs.hear(woken)
                elif woken:
                    self._reads.start_over(woken)
                else:
                    self._events_lost, self._sweep_at = True, 0.0
                woken = self._wakes.get_nowait()

    def _take_turn(self) -> None:
        """First what is urgent, then as long again of the sweep, so that neither starves."""
        runs, began = self._runs, self._clock.monotonic()
        self._look_at_changed()
        for run in self._pacer.due():
            runs.look(run, inspect=False)
        if (runs.changed_places or self._finder.listings.outdated) and began >= self._search_at:
            self._search()
        if ended := self._reads.read_on():
            runs.changed.add(ended)
            if self._left_unread and not self._reads.under_way:
                self._sweep_at = 0.0
        now = self._clock.monotonic()
        if self._sweep is None and now >= self._sweep_at:
            self._sweep = self._sweep_steps()
        for _ in self._sweep or ():
            if self._clock.monotonic() - now > max(_TURN, now - began) or self._stopping.is_set():
                return
        self._sweep = None

    def _look_at_changed(self) -> None:
        changed, self._runs.changed = self._runs.changed, set()
        for run in changed.union(self._reads.due()):
            self._in_line.pop(run, None)
            if not self._stopping.is_set():
                self._runs.look(run, inspect=True)

    def _search(self) -> None:
        """Look for runs that have come or gone."""
        runs, began = self._runs, self._clock.monotonic()
        places, runs.changed_places = runs.changed_places, set()
        for path in places:
            runs.check_place(path)
        if self._finder.listings.outdated:
            mine, lost = self._claims.mine, self._finder.tree.lost
            due = runs.locate()
            if len(due) > _READ_AT_ONCE:
                self._in_line.update(dict.fromkeys(due))
            else:
                runs.changed.update(due)
            if self._in_line or not mine <= self._claims.mine or lost != self._finder.tree.lost:
                self._sweep_at = 0.0
        cost = self._clock.monotonic() - began
        self._search_at = began + cost + min(_SEARCH_SPACING * cost, self._shared.interval)

    def _sweep_steps(self) -> Iterator[None]:
        shared, runs, began = self._shared, self._runs, self._clock.monotonic()
        if self._looks_begun < (asked := self._looks_asked):
            self._looks_begun, self._events_lost = asked, True
        # First, so that a process that ends cleanly in between is not taken for dead.
        jobs = self._jobs.look(self._active(), self._answered)
        yield from self._check_places()
        active = self._active()
        for run, inspect in self._poller.runs_due(active):
            inspect = inspect or run in self._in_line
            inspect = inspect or self._is_near_alert(run, active.get(run), jobs.get(run), began)
            self._in_line.pop(run, None)
            runs.look(run, inspect=inspect, in_progress=run in active)
            yield
        runs.release_all_but(active)
        cost = self._clock.monotonic() - began
        until = began + cost + max(shared.interval, cost, _LEAST_READING)
        while self._may_read_more() and self._clock.monotonic() < until:
            runs.look(self._in_line.popitem()[0], inspect=True)
            yield
        if self._finder.listings.outdated:
            self._search()
        self._look_at_changed()

        unread = frozenset({*self._in_line, *self._reads.under_way} & self._claims.mine)
        self._left_unread, self._failing = bool(unread), False
        if self._may_read_more() or self._events_lost or asked < self._looks_asked:
            self._sweep_at = 0.0
        else:
            self._sweep_at = began + max(shared.interval, 2 * cost)
        tree = self._finder.tree
        self._report(
            SweepDone(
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
            looks_done=0 if unread else asked,
        )

    def _is_near_alert(
        self, run: str, seen: Observation | None, job: JobState | None, now: float
    ) -> bool:
        """Then any file may be the sign of life, or of a clean end, that makes it needless."""
        if seen and seen.saving:
            return True
        stalls_at = self._root.stalls_at.get(run)
        return stalls_at is not None and (stalls_at <= now or bool(job and job.over))

    def _check_places(self) -> Iterator[None]:
        runs, listings = self._runs, self._finder.listings
        places = [*self._poller.places_due(), *runs.shrunk_places]
        runs.shrunk_places = set()
        if self._events_lost:
            self._events_lost = False
            places += listings.known
            self._in_line.update(dict.fromkeys(self._claims.mine))
        for path in places:
            runs.check_place(path)
            yield
        listings.outdated |= self._claims.any_released()
        self._search()

    def _may_read_more(self) -> bool:
        return bool(self._in_line) and len(self._reads.under_way) < _LONG_READS

    def _active(self) -> dict[str, Observation]:
        mine = self._claims.mine
        return {run: seen for run, seen in self._shared.active.copy().items() if run in mine}

    def _measure_disks(self) -> dict[str, Disk]:
        if not disk_space.RULE.of(self._watch.rules).enabled:
            return {}
        active = self._active().items()
        newest = {run: seen.checkpoints[-1] for run, seen in active if seen.checkpoints}
        return self._disks.measure(newest, self._answered)

    def _tidied(self) -> set[str]:
        """A root was deleted, not unmounted, if what lay above it is still on the same device."""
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

    def _report(self, report: RunChanged | SweepDone, looks_done: int = 0) -> None:
        while not self._stopping.is_set():
            if self._room.acquire(timeout=1):
                self._shared.inbox.put(ScanReport(report, partial(self._taken, looks_done)))
                return

    def _taken(self, looks_done: int) -> bool:
        self._looks_done = max(self._looks_done, looks_done)
        self._room.release()
        return not self._stopping.is_set()


def _is_absent(path: str) -> bool:
    """Not merely forbidden."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
