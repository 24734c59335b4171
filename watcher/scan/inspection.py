"""Stamps every file that bears on one run."""

import os
import stat
from collections.abc import Iterable, Iterator

from watcher.files import names
from watcher.files.content import bytes_or_empty, names_in, status_of
from watcher.files.run_files import (
    UNNUMBERED,
    File,
    RunFiles,
    Stamp,
    Unfinished,
    stamp_from,
    stamp_of,
)
from watcher.files.written import WRITTEN_LIST, Written, read_written
from watcher.frameworks.catalog import convention_of
from watcher.logs.formats import HOMES, RUN_NAMES, chosen, log_stamp
from watcher.model.checkpoint_names import CHECKPOINT
from watcher.model.snapshot import KEPT_FOLDER, STATE_FILE
from watcher.scan.listing import Listing, Listings, join
from watcher.scan.other_saves import other_saves

_SIGN_DEPTH = _LEVELS_ABOVE = 2
_MAX_SUBFOLDERS = 32  # of a run that holds more, only the latest are searched for signs of life


class Inspection:
    """One look at the files of one run."""

    def __init__(
        self, run: str, listing: Listing, listings: Listings, saves_in: str | None = None
    ) -> None:
        """`saves_in` is a folder elsewhere that holds the run's checkpoints."""
        self._saves_in = saves_in
        self._folders = {run: listing}
        self._run = run
        self._listings = listings
        self._naming = listings.naming_at(run)
        self._written = read_written(run) if WRITTEN_LIST in listing.named else Written()
        self._known: set[File] = set()
        self._states: list[File] = []
        self._others: list[File] = []
        self._stateless: list[tuple[str, int]] = []
        self._incomplete: list[tuple[str, int]] = []  # of trainers that write no state file

    def files(self, found_as: str, logs: tuple[str, ...], before: RunFiles | None) -> RunFiles:
        """Return the run's files. A save that was complete `before` is trusted while unchanged."""
        run, listing = self._run, self._folders[self._run]
        self._known = set(before.states if before else ())
        self._states += self._files(STATE_FILE)
        places = list(self._checkpoint_folders(logs))
        for folder, held in places:
            self._add_checkpoints(folder, held)
            self._add_saves(folder, held)
        self._count_users_checkpoints()
        if not (self._states or self._others or self._stateless or self._incomplete):
            self._others = self._other_saves(places) or self._other_saves(self._folders_above())
        self._others = [each for each in self._others if each.written_at >= self._written.since]
        saved_at = max((file.written_at for file in self._states + self._others), default=0.0)
        unfinished = self._unfinished(self._stateless, saved_at)
        other_unfinished = self._unfinished(self._incomplete, saved_at)
        results = self._files(*names.RESULTS, *names.WEIGHTS)
        for log in logs:
            self._folder(os.path.dirname(log))
        written: list[File | Unfinished] = [*results, *unfinished, *other_unfinished]
        written += self._files(WRITTEN_LIST)
        logs = tuple(dict.fromkeys((*logs, *self._written.logs)))
        activity_at = max(
            [self._signs(run, listing, {*logs}, _SIGN_DEPTH), *(x.written_at for x in written)]
        )
        return RunFiles(
            run,
            found_as,
            tuple(self._states),
            unfinished,
            (
                *self._files(*RUN_NAMES),
                *chosen(filter(None, map(self._log, logs)), has_states=bool(self._states)),
            ),
            results,
            activity_at or None,
            self._kept() if KEPT_FOLDER in listing.named else (),
            other_checkpoints=tuple(sorted(self._others, key=lambda file: file.number)),
            other_unfinished=other_unfinished,
            keys=self._naming.layout.keys,
            job_logs=self._naming.layout.job_logs,
        )

    def _stamp(self, path: str) -> Stamp | None:
        stamp = stamp_of(path)
        self._listings.answered()
        return stamp

    def _file(self, path: str) -> File | None:
        return File(path, stamp) if (stamp := self._stamp(path) or _broken(path)) else None

    def _log(self, path: str) -> File | None:
        stamp = log_stamp(path) or _broken(path)
        self._listings.answered()
        return File(path, stamp) if stamp else None

    def _files(self, *wanted: str) -> tuple[File, ...]:
        there = [name for name in wanted if name in self._folders[self._run].named]
        return tuple(filter(None, (self._file(join(self._run, name)) for name in there)))

    def _folder(self, path: str) -> Listing | None:
        if path not in self._folders and isinstance(found := self._listings.refresh(path), Listing):
            self._folders[path] = found
        return self._folders.get(path)

    def _checkpoint_folders(self, logs: tuple[str, ...]) -> Iterator[tuple[str, Listing]]:
        run, listing = self._run, self._folders[self._run]
        yield run, listing
        below = (*listing.folders, *listing.links)
        places = {join(run, name) for name in names.CHECKPOINT_FOLDERS if name in below}
        for version in filter(names.LIGHTNING_VERSION.search, map(os.path.dirname, logs)):
            if version != run:  # it resumes this run
                places.add(join(version, "checkpoints"))
        if names.CHECKPOINTS_LINK in listing.links:
            places.add(os.path.realpath(join(run, names.CHECKPOINTS_LINK)))
        for folder in map(os.path.dirname, self._written.saves):
            parent, name = os.path.split(folder)
            is_a_save = convention_of(name) or self._naming.step_of(name) is not None
            places.add(parent if is_a_save else folder)
        if self._saves_in and (held := self._folder(self._saves_in)):
            inner = {*names.CHECKPOINT_FOLDERS}.intersection(held.folders)
            places |= {self._saves_in, *(join(self._saves_in, name) for name in inner)}
        if self._naming.checkpoints_in:
            places.add(join(run, "/".join(self._naming.checkpoints_in)))
        if mirrored := names.MIRRORED.fullmatch(run):
            twin, known = f"{mirrored[1]}/checkpoints/{mirrored[2]}", self._listings.known
            # Outside what is searched, no listing would tell of it.
            if twin in known or (mirrored[1] not in known and os.path.isdir(twin)):
                places.add(twin)
        for place in sorted(places):
            if (held := self._folder(place)) and not _is_trainers(held):
                yield place, held

    def _folders_above(self) -> Iterator[tuple[str, Listing]]:
        """Yield the searched folders just above the run, as far as no other run lies beside it.

        Scripts often log to `out/logs/NAME` and save to `out`.
        """
        folder, runs = self._run, self._listings.runs
        for _ in range(0 if self._folders[folder].has_own_rows else _LEVELS_ABOVE):
            parent, name = os.path.split(folder)
            held = self._listings.cached(parent) and self._folder(parent)
            if not held or parent in runs:
                return
            beside = [each for each in held.folders if not _is_earlier_version(each, name)]
            if any(join(parent, each) in runs for each in beside if each != name):
                return
            yield (folder := parent), held

    def _other_saves(self, places: Iterable[tuple[str, Listing]]) -> list[File]:
        found = {f.path: f for at, held in places for f in other_saves(at, held, self._folder)}
        # Of runs with a state file or the callback's log, only Lightning's save in this way.
        only = ".ckpt" if self._folders[self._run].has_own_rows else ""
        return [file for path, file in found.items() if path.endswith(only)]

    def _add_checkpoints(self, folder: str, listing: Listing) -> None:
        for name in listing.checkpoints:
            path, step = join(folder, name), self._naming.step_of(name)
            number, staged = UNNUMBERED if step is None else step, name.startswith("tmp-checkp")
            found = None if staged else self._file(f"{path}/{STATE_FILE}")
            state = found and File(found.path, found.stamp, number, in_checkpoint=True)
            if state and (state in self._known or not _is_marked_incomplete(path)):
                self._states.append(state)
            elif state or staged or not self._add_marked(path, number, names.COMPLETE_MARKS):
                self._stateless.append((path, number))

    def _add_marked(self, path: str, number: int, marks: tuple[str, ...]) -> bool:
        stamp = next(filter(None, (self._stamp(f"{path}/{mark}") for mark in marks)), None)
        if stamp and number != UNNUMBERED:
            self._others.append(File(path, stamp, number))
        return stamp is not None

    def _count_users_checkpoints(self) -> None:
        """Count saves named by `checkpoints` as complete, if none of them has a state file."""
        if not self._naming.layout.checkpoints or any(f.in_checkpoint for f in self._states):
            return
        newest = max((number for _, number in self._stateless), default=0)
        for path, number in self._stateless:
            status = status_of(path)
            self._listings.answered()
            if status is None or number == UNNUMBERED:
                continue
            written = status.st_mtime_ns if status.st_size else None
            if stat.S_ISDIR(status.st_mode):
                written = self._last_write(path) if number == newest else status.st_mtime_ns
            if written:
                self._others.append(File(path, (written, *stamp_from(status)[1:]), number))
        self._stateless = []

    def _add_saves(self, folder: str, listing: Listing) -> None:
        tracked = _tracked_step(folder) if listing.saves and names.TRACKER in listing.named else -1
        for name in listing.saves:
            path, found = join(folder, name), convention_of(name)
            if found is None:
                continue
            convention, step = found
            if convention.mark:
                complete = self._add_marked(path, step, (convention.mark,))
            elif complete := step <= tracked:
                self._others += [File(path, s, step) for s in [self._stamp(path)] if s and s[1]]
            if not complete:
                self._incomplete.append((path, step))

    def _unfinished(self, saves: list[tuple[str, int]], saved_at: float) -> tuple[Unfinished, ...]:
        stamped = [(path, n, stamp[0] / 1e9) for path, n in saves if (stamp := self._stamp(path))]
        newest = max([saved_at, *(at for _, _, at in stamped)])
        found = []
        for path, number, at in stamped:
            # One that was left behind is not growing, so its weights are of no interest.
            if at < saved_at or (at < newest and not self._states):
                found.append(Unfinished(path, number, at, empty=False))
            else:
                written = self._last_write(path)
                found.append(Unfinished(path, number, (written or 0) / 1e9 or at, not written))
        return tuple(found)

    def _last_write(self, folder: str) -> int | None:
        # DeepSpeed and FSDP write their shards one level down.
        inside = (self._stamp(f"{at}/{n}") for at, _, files in os.walk(folder) for n in files)
        return max((stamp[0] for stamp in inside if stamp), default=None)

    def _signs(self, folder: str, listing: Listing, logs: set[str], depth: int) -> float:
        """Return the newest time of the files that are not read, but show that the run lives."""
        files = {join(folder, name) for name in (*listing.signs, *listing.logs)} - logs
        times = [stamp[0] / 1e9 for stamp in map(self._stamp, files) if stamp]
        if folder != self._run and folder.endswith("/completions"):  # trl adds a file at every log
            times.append(listing.changed_at)
        for path in self._subfolders(folder, listing) if depth else ():
            if (below := self._folder(path)) and not below.is_run:
                times.append(self._signs(path, below, logs, depth - 1))
        return max(times, default=0.0)

    def _subfolders(self, folder: str, listing: Listing) -> list[str]:
        changed_at = {}
        for path in (join(folder, name) for name in listing.folders if name not in HOMES):
            known = self._listings.cached(path)
            if path not in self._listings.runs:
                changed_at[path] = known.changed_at if known else float("inf")
        return sorted(changed_at, key=changed_at.__getitem__)[-_MAX_SUBFOLDERS:]

    def _kept(self) -> tuple[Stamp | None, ...]:
        kept = join(self._run, KEPT_FOLDER)
        copies = sorted(names_in(kept))
        return self._stamp(kept), *(self._stamp(f"{kept}/{name}/{STATE_FILE}") for name in copies)


def _is_earlier_version(name: str, than: str) -> bool:
    """Return whether both are Lightning's folders, where each launch takes the next number."""
    are_versions = all(names.LIGHTNING_VERSION.search(f"/{each}") for each in (name, than))
    return are_versions and (len(name), name) < (len(than), than)


def _is_trainers(listing: Listing) -> bool:
    """Return whether the folder is a Trainer's run of its own, whatever it is called."""
    numbered = any(map(CHECKPOINT.fullmatch, listing.checkpoints))
    return numbered or any(name in listing.named for name in (STATE_FILE, *RUN_NAMES))


def _is_marked_incomplete(checkpoint: str) -> bool:
    return os.access(f"{checkpoint}/{names.INCOMPLETE_MARK}", os.F_OK)


def _tracked_step(folder: str) -> int:
    try:
        return int(bytes_or_empty(join(folder, names.TRACKER), count=32))
    except ValueError:  # it may say `release`
        return -1


def _broken(path: str) -> Stamp | None:
    """Return a stamp for a file that is there but out of reach, so that its reader says why."""
    try:
        return stamp_from(os.lstat(path))
    except PermissionError:
        return stamp_of(os.path.dirname(path))
    except OSError:
        return None
