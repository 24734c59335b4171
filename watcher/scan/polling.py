"""Asks the storage whether runs have changed, in few calls, since shared storage is slow.

A *glance* at a run asks about the few paths where its next change is likely to show, and an
*inspection* asks about them all. A *place* is a folder or a link where a new run could appear.
"""

import os
from collections import Counter
from collections.abc import Callable, Collection
from sys import intern

from msgspec import Struct
from msgspec.structs import replace

from watcher.files.names import CHECKPOINT_FOLDERS
from watcher.files.run_files import File, RunFiles, Stamp, stamp_of
from watcher.logs.formats import log_stamp, may_be_urgent
from watcher.model.paths import is_under
from watcher.scan.discovery import Finder
from watcher.scan.listing import Listing, join
from watcher.scan.schedule import Schedule

_FEW_PLACES = 16  # are checked at every scan
_GLANCE_CALLS = 3
_LIVE_SECONDS = 900.0  # a log that is further behind the run's newest is not being written
_MAX_LIVE_LOGS = 8
_MAX_RECHECKED = 64  # folders in a scan, of those that are lost or were listed too early
_LONGEST_PEEK = 1 << 16  # bytes; more than this is worth a read of its own
_PEEK_OVERLAP = 32  # the end of a peek may have cut a word


class _Run(Struct, gc=False):
    """Holds digests of a run's files, so that ten thousand resting runs take little memory."""

    files: RunFiles | None  # only while the run is live
    digest: int
    folder: Stamp | None  # a run may also be a file, or a part of one
    paths: tuple[str, ...]  # of a glance, logs aside; relative to the run where they can be
    stamps: int
    logs: tuple[str, ...]
    log_stamps: int


class Poller:
    def __init__(self, finder: Finder, schedule: Schedule) -> None:
        self._finder, self._listings, self._schedule = finder, finder.listings, schedule
        self._runs: dict[str, _Run] = {}
        self._peeked: dict[str, dict[str, int]] = {}  # by run, then log: the bytes searched
        self._growths: Counter[str] = Counter()  # by run: the peeks that have found more
        self._places: list[str] = []  # where a new run could appear
        self._subfolders: list[str] = []  # of runs, whose glances cover what is likely there
        self._likely_places: list[str] = []

    def located(self, runs: Collection[str]) -> list[str]:
        """Follow these of the finder's runs. Returns those that are new, or surely changed."""
        known, tree = self._listings.known, self._finder.tree
        for run in self._runs.keys() - runs:
            del self._runs[run]
            self._end_peeks(run)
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
            if run not in self._runs or self._runs[run].folder != self._folder_stamp(run)
        ]

    def places_due(self) -> list[str]:
        """Return the places that this scan checks."""
        turn = self._schedule.share(self._places, few=_FEW_PLACES)
        turn += self._schedule.share(self._subfolders, few=1)
        doubtful = self._listings.doubtful()  # a run that is yet to be read is listed then
        doubtful = [at for at in doubtful if at in self._runs or at not in self._finder.runs]
        return list(dict.fromkeys([*self._likely_places, *turn, *doubtful[-_MAX_RECHECKED:]]))

    def check_place(self, path: str) -> str | None:
        """Check a folder, a link or a file that is not yet a log. Returns a run that it changed."""
        listings = self._listings
        self._finder.ownership.reconsider(path)
        listings.refresh_target(path)
        before = listings.known.get(path)
        return self.run_of(path) if before and listings.refresh(path) != before else None

    def glance(self, run: str) -> RunFiles | None:
        """Return the run's files if a glance shows that they have changed."""
        known, is_live = self._runs.get(run), self._schedule.has_changed_lately(run)
        self._end_peeks(run)
        if known is None or (is_live and known.files and known.files.is_saving):
            return self.inspect(run)
        if hash(self._stamps(run, known.paths, stamp_of)) != known.stamps:
            return self.inspect(run)
        stamps = self._stamps(run, known.logs, log_stamp)
        if hash(stamps) == known.log_stamps:
            return None
        if known.files is None or None in stamps:
            return self.inspect(run)
        paths = (_whole(log, run) for log in known.logs)
        grown = {
            path: File(path, stamp) for path, stamp in zip(paths, stamps, strict=True) if stamp
        }
        files = replace(known.files, logs=tuple(grown.get(f.path, f) for f in known.files.logs))
        known.files, known.digest, known.log_stamps = files, _digest(files), hash(stamps)
        self._note_change(files)
        return files

    def inspect(self, run: str) -> RunFiles | None:
        """Return all the run's files, or `None` if it is gone."""
        self._end_peeks(run)
        before = self._runs.get(run)
        files = self._finder.look(run, before.files if before else None)
        if files is None:
            return None
        logs = live_logs(files)
        others = self._likely_to_change(files, logs)
        known = self._runs[run] = _Run(
            files,
            _digest(files),
            others.get(run),
            tuple(_relative(path, run) for path in others),
            hash(tuple(others.values())),
            tuple(_relative(log.path, run) for log in logs),
            hash(tuple(log.stamp for log in logs)),
        )
        if before and before.digest != known.digest:
            self._note_change(files)
        return files

    def peek(self, run: str) -> bool:
        """Return whether the run's logs have gained something that should not wait for its turn."""
        files = self.files_of(run)
        if files is None:
            return True
        if run not in self._peeked:
            self._peeked[run] = {log.path: log.stamp[1] for log in files.logs}
        searched = self._peeked[run]
        for path, offset in searched.items():
            start = max(0, offset - _PEEK_OVERLAP)
            try:
                new = _read_at(path, start)
            except OSError:
                return True
            end = searched[path] = start + len(new)
            if end < offset or len(new) == _LONGEST_PEEK:
                return True
            if end > offset:
                self._growths[run] += 1
                if may_be_urgent(path, new):
                    return True
        return False

    def keeps_growing(self, run: str) -> bool:
        """Return whether peeks have found more in the run's logs again and again."""
        return self._growths[run] > 1

    def files_of(self, run: str) -> RunFiles | None:
        return known.files if (known := self._runs.get(run)) else None

    def release(self, run: str) -> None:
        """Keep only the digests of a run that seems to be over."""
        if known := self._runs.get(run):
            known.files = None

    def run_of(self, folder: str) -> str | None:
        """Return the run that is this folder, or lies a level or two above it."""
        for _ in range(3):
            if folder in self._finder.runs:
                return folder
            folder = folder.rpartition("/")[0]
        return None

    def _end_peeks(self, run: str) -> None:
        self._peeked.pop(run, None)
        self._growths.pop(run, None)

    def _folder_stamp(self, run: str) -> Stamp | None:
        return listing.stamp if (listing := self._listings.cached(run)) else None

    def _note_change(self, files: RunFiles) -> None:
        self._schedule.changed(files.run)
        for log in files.logs:
            self._finder.ownership.reconsider(log.path)

    def _stamps(
        self, run: str, paths: tuple[str, ...], stamp: Callable[[str], Stamp | None]
    ) -> tuple[Stamp | None, ...]:
        if not paths:
            return ()
        stamps = tuple([stamp(_whole(path, run)) for path in paths])
        self._listings.answered()
        return stamps

    def _likely_to_change(self, files: RunFiles, logs: list[File]) -> dict[str, Stamp]:
        """Return the folders that gain a log or a checkpoint, then states to be written over."""
        run = files.run
        folders = [run, *(join(run, name) for name in CHECKPOINT_FOLDERS)]
        folders += filter(None, [self._finder.ownership.saves_in.get(run)])
        folders += [os.path.dirname(save.path) for save in files.other_checkpoints[-1:]]
        for folder in (os.path.dirname(log.path) for log in logs[-1:] if log.path != run):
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
    """Return the logs that may still be written, the newest last."""
    logs = sorted(files.logs, key=lambda log: log.stamp)[-_MAX_LIVE_LOGS:]
    return [log for log in logs if logs[-1].written_at - log.written_at < _LIVE_SECONDS]


def _read_at(path: str, offset: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        return os.pread(descriptor, _LONGEST_PEEK, offset)
    finally:
        os.close(descriptor)


def _digest(files: RunFiles) -> int:
    """Leave out the kept copies, which are watcher's work and no sign of the run's life."""
    return hash(replace(files, kept=()))


def _whole(path: str, run: str) -> str:
    return run if not path else path if path[0] == "/" else f"{run}/{path}"


def _relative(path: str, run: str) -> str:
    return intern(path[len(run) :].lstrip("/")) if is_under(path, run) else path
