"""Decides what a sweep asks the storage, since shared storage is slow and sends no events.

A *glance* at a run asks about the few paths where its next change is likely to show; an
*inspection* asks about them all. Runs in progress get a glance at every sweep. Others take turns.
"""

import math
import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from sys import intern

from msgspec import Struct
from msgspec.structs import replace

from watcher.files.names import CHECKPOINT_FOLDERS
from watcher.files.run_files import File, RunFiles, Stamp, stamp_of
from watcher.model.paths import is_under
from watcher.scan.discovery import Finder
from watcher.scan.listing import Listing, join

ROUND_SWEEPS = 30  # in which every run gets a glance, and every one in progress an inspection
_ROUND_SECONDS = 600.0  # at most, where sweeps are far apart
_ROUNDS_TO_INSPECT_ALL = 6
_FEW_RUNS, _FEW_PLACES = 8, 16  # get their turn at every sweep
_QUIET_SWEEPS = 3  # after a change, until the run is inspected for its last signs of life
_GLANCE_CALLS = 3
_LIVE_SECONDS = 900.0  # a log that is further behind the run's newest is not being written
_MAX_LIVE_LOGS = 8
_MAX_RECHECKED = 64  # folders in a sweep, of those that are lost or were listed too early


class _Run(Struct, gc=False):
    """Digests, so that ten thousand runs that are over take little memory."""

    files: RunFiles | None  # only while the run is live
    digest: int
    folder: Stamp
    paths: tuple[str, ...]  # of a glance, logs aside; relative to the run where they can be
    stamps: int
    logs: tuple[str, ...]
    log_stamps: int
    changed_in: int  # the number of a sweep


class _Turns:
    def __init__(self, sweeps: float, at_least: int) -> None:
        self._sweeps, self._at_least = sweeps, at_least
        self._waiting: deque[str] = deque()
        self._share = 0

    def next(self, everybody: Callable[[], Iterable[str]]) -> list[str]:
        if not self._waiting:
            self._waiting.extend(everybody())
            self._share = max(self._at_least, math.ceil(len(self._waiting) / self._sweeps))
        return [self._waiting.popleft() for _ in range(min(self._share, len(self._waiting)))]


class Poller:
    def __init__(self, finder: Finder, interval: float) -> None:
        self._finder, self._listings = finder, finder.listings
        self._runs: dict[str, _Run] = {}
        self._sweep = 0
        self._round = sweeps = max(1.0, min(ROUND_SWEEPS, _ROUND_SECONDS / interval))
        self._glances = _Turns(sweeps, _FEW_RUNS)
        self._inspections = _Turns(sweeps * _ROUNDS_TO_INSPECT_ALL, 1)
        self._live_inspections = _Turns(sweeps, 1)
        self._place_turns = _Turns(sweeps, _FEW_PLACES)
        self._subfolder_turns = _Turns(sweeps, 1)
        self._places: list[str] = []  # where a new run could appear
        self._subfolders: list[str] = []  # of runs, whose glances cover what is likely there
        self._likely_places: list[str] = []
        self._changed: set[str] = set()  # the runs that did during the last round

    def located(self, runs: Collection[str]) -> list[str]:
        """Follow these of the finder's runs. Returns those that are new, or surely changed."""
        known, tree = self._listings.known, self._finder.tree
        for run in self._runs.keys() - runs:
            del self._runs[run]
            self._changed.discard(run)
        pending = self._finder.ownership.pending
        times = {
            path: each.changed_at if isinstance(each, Listing) else 0.0
            for path, each in known.items()
            if path not in runs
        } | pending
        links = [path for path in self._listings.targets if path not in known]
        outside = [path for path in times if path in pending or self.run_of(path) is None]
        self._places, self._subfolders = [*outside, *links], list(times.keys() - outside)
        latest = sorted(outside, key=times.__getitem__)[-_FEW_PLACES:]
        self._likely_places = [*tree.entrances, *list(tree.lost)[:_MAX_RECHECKED], *latest]
        return [
            run
            for run in runs
            if run not in self._runs or self._runs[run].folder != getattr(known[run], "stamp", None)
        ]

    def places_due(self) -> list[str]:
        """Begins a sweep."""
        self._sweep += 1
        turn = self._place_turns.next(lambda: self._places)
        turn += self._subfolder_turns.next(lambda: self._subfolders)
        doubtful = self._listings.doubtful()  # a run that is yet to be read is listed then
        doubtful = [at for at in doubtful if at in self._runs or at not in self._finder.runs]
        return list(dict.fromkeys([*self._likely_places, *turn, *doubtful[-_MAX_RECHECKED:]]))

    def check_place(self, path: str) -> str | None:
        """A folder, a link or a file that is not yet a log. Returns a run that this changed."""
        listings = self._listings
        self._finder.ownership.reconsider(path)
        listings.refresh_target(path)
        before = listings.known.get(path)
        return self.run_of(path) if before and listings.refresh(path) != before else None

    def runs_due(self, in_progress: Collection[str]) -> Iterator[tuple[str, bool]]:
        """Each with whether to inspect it. Those in progress come first."""
        self._changed = {run for run in self._changed if self._age(run) <= self._round}
        live = self._changed.union(in_progress)
        inspect = {run for run in self._changed if self._age(run) == _QUIET_SWEEPS}
        inspect.update(self._live_inspections.next(lambda: live))
        inspect.update(self._inspections.next(lambda: self._runs.keys() - live))
        turn = self._glances.next(lambda: self._runs.keys() - live)
        for run in dict.fromkeys([*in_progress, *live, *inspect, *turn]):
            yield run, run in inspect or (run in live and self.files_of(run) is None)

    def glance(self, run: str) -> RunFiles | None:
        """`None` if nothing is new."""
        known = self._runs.get(run)
        if known is None or (run in self._changed and known.files and known.files.is_saving):
            return self.inspect(run)
        if hash(self._stamps(run, known.paths)) != known.stamps:
            return self.inspect(run)
        stamps = self._stamps(run, known.logs)
        if hash(stamps) == known.log_stamps:
            return None
        if known.files is None or None in stamps:
            return self.inspect(run)
        paths = (os.path.join(run, log) for log in known.logs)
        grown = {
            path: File(path, stamp) for path, stamp in zip(paths, stamps, strict=True) if stamp
        }
        files = replace(known.files, logs=tuple(grown.get(f.path, f) for f in known.files.logs))
        known.files, known.digest, known.log_stamps = files, hash(files), hash(stamps)
        self._note_change(known, files)
        return files

    def inspect(self, run: str) -> RunFiles | None:
        """`None` if the run is gone."""
        before = self._runs.get(run)
        files = self._finder.look(run, before.files if before else None)
        if files is None:
            return None
        logs = live_logs(files)
        others = self._likely_to_change(files, logs)
        known = self._runs[run] = _Run(
            files,
            hash(files),
            others[run],
            tuple(_relative(path, run) for path in others),
            hash(tuple(others.values())),
            tuple(_relative(log.path, run) for log in logs),
            hash(tuple(log.stamp for log in logs)),
            before.changed_in if before else -ROUND_SWEEPS - 1,
        )
        if before and before.digest != known.digest:
            self._note_change(known, files)
        return files

    def files_of(self, run: str) -> RunFiles | None:
        return known.files if (known := self._runs.get(run)) else None

    def has_changed_lately(self, run: str) -> bool:
        return run in self._changed

    def release(self, run: str) -> None:
        """The run is over, as far as can be told."""
        if known := self._runs.get(run):
            known.files = None

    def run_of(self, folder: str) -> str | None:
        """The run that is this folder, or lies a level or two above it."""
        for _ in range(3):
            if folder in self._finder.runs:
                return folder
            folder = folder.rpartition("/")[0]
        return None

    def _age(self, run: str) -> int:
        return self._sweep - self._runs[run].changed_in

    def _note_change(self, known: _Run, files: RunFiles) -> None:
        known.changed_in = self._sweep
        self._changed.add(files.run)
        for log in files.logs:
            self._finder.ownership.reconsider(log.path)

    def _stamps(self, run: str, paths: tuple[str, ...]) -> tuple[Stamp | None, ...]:
        stamps = tuple(stamp_of(os.path.join(run, path) if path else run) for path in paths)
        self._listings.answered()
        return stamps

    def _likely_to_change(self, files: RunFiles, logs: list[File]) -> dict[str, Stamp]:
        """The folders that gain a launch's log or a checkpoint, then states to be written over."""
        run = files.run
        folders = [run, *(join(run, name) for name in CHECKPOINT_FOLDERS)]
        folders += [os.path.dirname(save.path) for save in files.other_checkpoints[-1:]]
        for folder in (os.path.dirname(log.path) for log in logs[-1:]):
            inside = folder != run and is_under(folder, run)
            folders.append(
                join(run, _relative(folder, run).partition("/")[0]) if inside else folder
            )
        own = (folder for folder in folders if folder == run or folder not in self._finder.runs)
        stamps = {folder: each.stamp for folder in own if (each := self._listings.cached(folder))}
        if states := sorted(files.states, key=lambda state: state.number):
            newest = max(range(len(states)), key=lambda n: (states[n].stamp[0], n))
            # A resume goes on to the next number, and a rerun starts again at the lowest.
            likely = states[newest], states[(newest + 1) % len(states)]
            for state in likely[: max(0, _GLANCE_CALLS - len(stamps) - len(logs))]:
                stamps[state.path] = state.stamp
        return stamps


def live_logs(files: RunFiles) -> list[File]:
    """The newest last."""
    logs = sorted(files.logs, key=lambda log: log.stamp)[-_MAX_LIVE_LOGS:]
    return [log for log in logs if logs[-1].written_at - log.written_at < _LIVE_SECONDS]


def _relative(path: str, run: str) -> str:
    return intern(path[len(run) :].lstrip("/")) if is_under(path, run) else path
