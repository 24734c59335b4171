"""A thread for each watched path does all its file I/O, so a mount that hangs holds up no other."""

import os
import threading
import time
from collections.abc import Sequence
from pathlib import PurePath
from queue import Empty, SimpleQueue

import structlog
from msgspec import Struct

from watcher.config.watch_paths import watch_for
from watcher.daemon.reports import Inbox, RunChanged, ScanReport, SweepDone
from watcher.model.codec import pack, unpack
from watcher.model.disk import Disk
from watcher.model.observation import STATE_FILE, Observation
from watcher.model.paths import fixed_part, is_under
from watcher.probes.host import Probes, disk_usage
from watcher.rules import bad_checkpoint, disk_space
from watcher.settings import Watch
from watcher.sources.files import status_of
from watcher.sources.folders.discovery import Finder, RunFiles
from watcher.sources.folders.events import FileEvents
from watcher.sources.folders.names import CHECKPOINT, LOGS
from watcher.sources.run_reader import Cursor, read_run
from watcher.sources.weights.verifier import Verifier, is_in_progress

_REPORTS_AHEAD = 8  # bounds the rows in memory when the main loop is the slower
_FIRST_RETRY, _LAST_RETRY = 0.05, 60.0
_SWEEP_SPACING = 3  # early sweeps take at most a quarter of the time
_EVENT_SPACING = 0.05  # a log that gains a line every millisecond is read in batches

log = structlog.get_logger()


class ScanContext(Struct):
    """What the scanners of one config have in common. Single dict operations need no lock."""

    watches: Sequence[Watch]
    interval: float
    inbox: Inbox
    probes: Probes
    cursors: dict[str, bytes]
    claims: dict[str, str]  # run: watched path; symlinks can lead several to one run
    active: dict[str, Observation]  # kept by the main loop: the runs worth probing


class Scanner(threading.Thread):
    def __init__(self, watch: Watch, known_roots: dict[str, int], shared: ScanContext) -> None:
        """The main loop keeps `known_roots`, with their devices, up to date."""
        super().__init__(name="scanner", daemon=True)
        self._watch = watch
        self._known_roots = known_roots
        self._shared = shared
        self._finder = Finder(watch.path, watch.layout)
        self._wakes: SimpleQueue[str | None] = SimpleQueue()
        self._events = FileEvents((STATE_FILE, *LOGS), self._wakes.put)
        self._room = threading.Semaphore(_REPORTS_AHEAD)
        self._stopping = threading.Event()
        self._seen: dict[str, RunFiles] = {}
        self._verifiers: dict[str, Verifier] = {}
        self._foreign: set[str] = set()
        self._retries: dict[str, tuple[float, float]] = {}  # run: when, and the wait before that
        self._rereads: SimpleQueue[str] = SimpleQueue()
        self._sweep_at = 0.0
        self._earliest_sweep = 0.0

    def stop(self) -> None:
        self._stopping.set()
        self._wakes.put(None)

    def read_again(self, path: str) -> None:
        """Drop the run's cursor, and read it from its start if it is there. From any thread."""
        self._rereads.put(path)
        self._wakes.put(os.path.join(path, STATE_FILE))

    def run(self) -> None:
        while not self._stopping.is_set():
            try:
                if time.monotonic() >= self._sweep_at:
                    self._sweep()
                self._read_changed(self._wait())
            except Exception:  # if it lasts, the lack of reports raises an alert
                log.exception("sweep failed", watch=self._watch.path)
                self._stopping.wait(self._shared.interval)
        self._events.close()

    def _wait(self) -> set[str]:
        """Sleep until something is due. Returns the runs that deserve a look."""
        due = min([self._sweep_at, *(at for at, _ in self._retries.values())])
        folders = set()
        try:
            woken = self._wakes.get(timeout=max(0.0, due - time.monotonic()))
            while True:
                folder = _run_folder(woken) if woken else ""
                if folder in self._seen:
                    folders.add(folder)
                elif folder not in self._foreign:
                    self._sweep_at = min(self._sweep_at, self._earliest_sweep)
                woken = self._wakes.get_nowait()
        except Empty:
            now = time.monotonic()
        while not self._rereads.empty():
            path = self._rereads.get()
            self._shared.cursors.pop(path, None)
            self._retries[path] = (0.0, _LAST_RETRY)
        return folders | {path for path, (at, _) in self._retries.items() if at <= now}

    def _read_changed(self, paths: set[str]) -> None:
        for path in paths:
            known = self._seen.get(path)
            files = self._finder.look(path, known) if known else None
            if files and files.run == path:
                self._read(files)
            else:
                self._retries.pop(path, None)
        if paths:
            self._stopping.wait(_EVENT_SPACING)

    def _sweep(self) -> None:
        shared, began = self._shared, time.monotonic()
        # First, so that a process that ends cleanly in between is not taken for dead.
        alive = {
            path: (seen.process, shared.probes.is_alive(seen.process))
            for path, seen in self._active()
            if seen.process
        }
        sweep = self._finder.sweep()
        cost = time.monotonic() - began
        self._earliest_sweep = began + cost + max(_EVENT_SPACING, _SWEEP_SPACING * cost)
        self._sweep_at = max(began + shared.interval, began + 2 * cost)

        mine = {path: files for path, files in sweep.runs.items() if self._owns(files)}
        self._foreign = sweep.runs.keys() - mine.keys()
        for path in self._seen.keys() - mine.keys():
            del self._seen[path]
            self._verifiers.pop(path, None)
            shared.claims.pop(path, None)
        linked = [path for path, files in mine.items() if path != files.found_as]
        outside = [path for path in linked if not any(is_under(path, r) for r in sweep.roots)]
        if self._events.follow([*sweep.roots, *outside]):
            self._sweep_at = self._earliest_sweep  # for what changed before events were on
        for files in mine.values():
            self._read(files)
        self._report(
            SweepDone(
                watch=self._watch.path,
                began=began,
                runs=frozenset(mine),
                roots={root: at.st_dev for root in sweep.roots if (at := status_of(root))},
                lost=sweep.lost,
                tidied=self._tidied(sweep.roots),
                absent=not sweep.roots and _is_absent(self._watch.path),
                alive=alive,
                disks=self._disks() if disk_space.RULE.of(self._watch.rules).enabled else {},
            )
        )

    def _tidied(self, roots: list[str]) -> set[str]:
        """A root was deleted, not unmounted, if what lay above it is still on the same device."""
        gone = self._known_roots.copy().keys() - set(roots)
        if not gone or not status_of(fixed_part(self._watch.path)):
            return set()
        return {
            root
            for root in gone
            for above in [next(filter(None, map(status_of, PurePath(root).parents)), None)]
            if above and above.st_dev == self._known_roots.get(root) and _is_absent(root)
        }

    def _active(self) -> list[tuple[str, Observation]]:
        return [item for item in self._shared.active.copy().items() if item[0] in self._seen]

    def _disks(self) -> dict[str, Disk]:
        return {
            path: disk
            for path, seen in self._active()
            if seen.checkpoints and (disk := disk_usage(path, seen.checkpoints[-1]))
        }

    def _owns(self, files: RunFiles) -> bool:
        if files.run in self._seen:
            return True
        if watch_for(files.found_as, self._shared.watches) not in (self._watch, None):
            return False
        return self._shared.claims.setdefault(files.run, self._watch.path) == self._watch.path

    def _read(self, files: RunFiles) -> None:
        path, known = files.run, self._seen.get(files.run)
        retry = self._retries.get(path)
        if files == known and not (retry and retry[0] <= time.monotonic()):
            return
        if self._stopping.is_set():
            return
        cursor = self._cursor(path)
        try:
            found, moved_on = read_run(files, cursor)
            self._verify(path, found)
            packed = pack(moved_on)
        except Exception as error:  # a bug in a reader must cost only this run
            log.exception("could not read a run", run=path)
            found = Observation(problem=f"reading {path} raised {type(error).__name__}: {error}")
            packed = self._shared.cursors.get(path, b"")
        self._seen[path], self._shared.cursors[path] = files, packed
        self._retries.pop(path, None)
        if found.problem and not found.saving:  # likely a write in progress; its end may be silent
            wait = min(2 * retry[1], _LAST_RETRY) if retry and files == known else _FIRST_RETRY
            self._retries[path] = (time.monotonic() + wait, wait)
        if found.look_again_in is not None:
            asked = (time.monotonic() + found.look_again_in, _FIRST_RETRY)
            at, wait = self._retries.get(path, asked)
            self._retries[path] = (min(at, asked[0]), wait)
        self._report(
            RunChanged(
                watch=self._watch.path,
                path=path,
                found_as=files.found_as,
                inode=status.st_ino if (status := status_of(path)) else 0,
                found=found,
                cursor=packed,
                from_start=cursor is None,
                as_it_happened=known is not None,
                process_alive=self._shared.probes.is_alive(found.process)
                if found.process
                else None,
            )
        )

    def _verify(self, path: str, found: Observation) -> None:
        """Only a run in progress has its checkpoints opened."""
        settings = bad_checkpoint.RULE.of(self._watch.rules)
        verifier = self._verifiers.pop(path, None)
        if settings.enabled and (verifier or is_in_progress(found)):
            verifier = verifier or Verifier(waits=True)
            verifier.verify(path, found, settings.after)
            if found.look_again_in is not None or is_in_progress(found):
                self._verifiers[path] = verifier

    def _cursor(self, path: str) -> Cursor | None:
        try:
            return unpack(self._shared.cursors[path], Cursor)
        except (KeyError, ValueError):
            return None

    def _report(self, report: RunChanged | SweepDone) -> None:
        while not self._stopping.is_set():
            if self._room.acquire(timeout=1):
                self._shared.inbox.put(ScanReport(report, self._taken))
                return

    def _taken(self) -> bool:
        self._room.release()
        return not self._stopping.is_set()


def _run_folder(file: str) -> str:
    folder = os.path.dirname(file)
    return os.path.dirname(folder) if CHECKPOINT.fullmatch(os.path.basename(folder)) else folder


def _is_absent(path: str) -> bool:
    """Not merely forbidden."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
