"""What a folder holds, by name, remembered until somebody asks whether it has changed."""

import os
import re
from collections.abc import Callable, Container, Iterable
from sys import intern

from msgspec import Struct

from watcher.files.content import status_of
from watcher.files.errors import reason_of
from watcher.files.names import (
    EXIT_RECORD,
    HUB_CHECKPOINT,
    RESULTS,
    SKIPPED,
    TRACKER,
    WEIGHTS,
    Naming,
    is_saved_file,
)
from watcher.files.run_files import Stamp, modified_at, stamp_from
from watcher.files.written import WRITTEN_LIST
from watcher.frameworks.catalog import CONVENTIONS, convention_of
from watcher.logs.formats import HOMES, RUN_NAMES, format_named
from watcher.model.checkpoint_names import CHECKPOINT
from watcher.model.clock import Clock
from watcher.model.snapshot import KEPT_FOLDER, STATE_FILE

_NAMED = frozenset(
    {STATE_FILE, WRITTEN_LIST, KEPT_FOLDER, EXIT_RECORD, TRACKER, *RUN_NAMES, *RESULTS, *WEIGHTS}
)
# Written once, so no sign of life.
_STATIC = re.compile(
    r"\.|_watcher|tokenizer|vocab|merges|special_tokens|added_tokens|chat_template|README"
    r"|.*(config\.json|\.(safetensors|bin|pt|pth|gguf|model|py|sh|yaml|yml))$"
)
_MAX_SIGNS = 32
# File times are coarse, so a folder can change again without its time moving.
_STABLE_AFTER_SECONDS = 2.0
_SURELY_OLD_SECONDS = 3600.0


class Listing(Struct, gc=False):
    """The names in one folder, sorted by what they may be."""

    stamp: Stamp
    device: int
    inode: int
    folders: tuple[str, ...] = ()
    links: tuple[str, ...] = ()  # may lead to folders, now or later
    checkpoints: tuple[str, ...] = ()  # by Trainer's name or the user's
    saves: tuple[str, ...] = ()  # by one of the CONVENTIONS
    saved_files: tuple[str, ...] = ()  # such as `ckpt.pt`
    named: tuple[str, ...] = ()  # the state file, logs, results, final weights and watcher's own
    logs: tuple[str, ...] = ()  # other logs, which may belong to a run in another folder
    output: tuple[str, ...] = ()  # files that may hold what a job printed, unless it `has_own_rows`
    signs: tuple[str, ...] = ()  # other files, whose times show that the run is alive
    is_run: bool = False  # by its own contents
    has_own_rows: bool = False  # in a state file, or in a log of one of the RUN_NAMES

    @property
    def changed_at(self) -> float:
        return self.stamp[0] / 1e9

    @property
    def outline(self) -> tuple[object, ...]:
        """Return all that bears on which runs there are."""
        place = self.device, self.inode, self.folders, self.links
        return *place, self.logs, self.output, self.is_run, bool(self.checkpoints)


# Stands for the folder of a run that is a file, or a part of one.
NO_FOLDER = Listing((0, 0, 0), 0, 0)


class Unlisted(Struct, frozen=True, gc=False):
    """Why a path could not be listed."""

    reason: str
    absent: bool
    is_folder: bool  # for certain, although it cannot be listed


class Listings:
    """Remembers listings. Only `refresh` and the first question about a path touch the storage."""

    def __init__(
        self, naming_at: Callable[[str], Naming], answered: Callable[[], None], clock: Clock
    ) -> None:
        self._clock = clock
        self.naming_at = naming_at
        self.answered = answered  # called whenever the storage has
        self.outdated = True  # there may be other runs than when this was last cleared
        self.known: dict[str, Listing | Unlisted] = {}
        self.runs: Container[str] = ()
        self.targets: dict[str, str] = {}  # of paths that may be links
        self._unstable: dict[str, float] = {}  # folder: when its present stamp was first seen

    def cached(self, folder: str) -> Listing | None:
        listing = self.known.get(folder)
        return listing if isinstance(listing, Listing) else None

    def of(self, folder: str) -> Listing | Unlisted:
        if folder not in self.known:
            self.known[folder] = self._read(folder, None)
        return self.known[folder]

    def refresh(self, folder: str) -> Listing | Unlisted:
        before = self.known.get(folder)
        after = self.known[folder] = self._read(folder, before)
        if before is None or before is after or before == after:
            return after
        if isinstance(before, Listing) and isinstance(after, Listing):
            self.outdated |= before.outline != after.outline
            if (before.device, before.inode) == (after.device, after.inode):
                return after
        self.outdated = True
        self._forget_below(folder, before)
        if (parent := os.path.dirname(folder)) in self.known and parent != folder:
            self.refresh(parent)
        return after

    def target(self, path: str) -> str:
        """Return the real path, given one whose parent is real."""
        if path not in self.targets:
            self.targets[path] = os.path.realpath(path) if os.path.islink(path) else path
            self.answered()
        return self.targets[path]

    def refresh_target(self, path: str) -> None:
        if before := self.targets.pop(path, None):
            self.outdated |= self.target(path) != before

    def doubtful(self) -> list[str]:
        """Return the folders that were listed too soon after a change, and may now be again."""
        now = self._clock.monotonic()
        return [path for path, at in self._unstable.items() if now - at > _STABLE_AFTER_SECONDS]

    def keep_only(self, paths: set[str]) -> None:
        for table in (self.known, self.targets, self._unstable):
            for path in table.keys() - paths:
                del table[path]

    def _forget_below(self, folder: str, listing: Listing | Unlisted | None) -> None:
        pending = [(folder, listing)]
        while pending:
            folder, listing = pending.pop()
            if isinstance(listing, Listing):
                for name in (*listing.folders, *listing.links):
                    self.targets.pop(path := join(folder, name), None)
                    pending.append((path, self.known.pop(path, None)))

    def _read(self, folder: str, before: Listing | Unlisted | None) -> Listing | Unlisted:
        first_seen, now = self._unstable.pop(folder, None), self._clock.monotonic()
        status = None
        try:
            status = os.stat(folder)
            same = isinstance(before, Listing) and (before.stamp, before.device, before.inode) == (
                stamp_from(status),
                status.st_dev,
                status.st_ino,
            )
            if before and same and first_seen is None:
                return before
            listing = _list(folder, status, self.naming_at(folder))
        except OSError as error:
            absent = isinstance(error, FileNotFoundError | NotADirectoryError)
            return Unlisted(reason_of(error), absent, is_folder=bool(status) and not absent)
        finally:
            self.answered()
        first_seen = first_seen if same and first_seen else now
        is_old = self._clock.time() - status.st_ctime > _SURELY_OLD_SECONDS
        if now - first_seen <= _STABLE_AFTER_SECONDS and not is_old:
            self._unstable[folder] = first_seen
        return listing


def join(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}"


def _list(folder: str, status: os.stat_result, naming: Naming) -> Listing:
    links: list[str] = []
    folders, checkpoints, named, files = [], [], [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            if name in _NAMED:
                named.append(name)
            elif entry.is_file(follow_symlinks=False):
                files.append(name)
            elif naming.step_of(name) is not None:
                checkpoints.append(name)
            elif name in SKIPPED or name.startswith(".Trash"):
                continue
            elif entry.is_symlink():
                if not _names_a_checkpoint(entry.path, naming):
                    (files if os.path.isfile(entry.path) else links).append(name)
            elif entry.is_dir():
                folders.append(name)
    if HUB_CHECKPOINT in folders and not checkpoints:
        folders.remove(HUB_CHECKPOINT)
        checkpoints.append(HUB_CHECKPOINT)
    if naming.layout.checkpoints:
        checkpoints += [name for name in files if _is_users_checkpoint(name, naming)]
    saves = []
    if TRACKER in named or any(folder.endswith(f"/{each.inside}") for each in CONVENTIONS):
        saves = [name for name in folders if _is_save(folder, name, tracked=TRACKER in named)]
    if searched := HOMES.get(os.path.basename(folder)):
        folders = [name for name in folders if re.fullmatch(searched, name)]
        files, links = [], []
    formats = {name: found for name in files if (found := format_named(name))}
    logs = [name for name, found in formats.items() if not found.is_fallback]
    own = {below for name in logs for below in formats[name].own_folders(folder)}
    folders = [name for name in folders if name not in own]
    if naming.log_globs:
        logs = [*{*logs, *filter(naming.may_be_log, files)}]
    has_own_rows = any(name in named for name in (STATE_FILE, *RUN_NAMES))
    is_run = has_own_rows or bool(checkpoints) or WRITTEN_LIST in named
    taken = {*logs, *saves, *checkpoints}
    signs = [
        name
        for name in files
        if (not _STATIC.match(name) if is_run else name.endswith(".log")) and name not in taken
    ]
    if len(signs) > _MAX_SIGNS:
        signs = sorted(signs, key=lambda name: _time(f"{folder}/{name}"))[-_MAX_SIGNS:]
    return Listing(
        stamp_from(status),
        status.st_dev,
        status.st_ino,
        folders=_names(name for name in folders if name not in taken),
        links=_names(links),
        checkpoints=_names(checkpoints),
        saves=_names(saves),
        saved_files=_names(filter(is_saved_file, files)),
        named=_names(named),
        logs=_names(logs),
        output=() if has_own_rows else _names(formats.keys() - taken),
        signs=_names(signs),
        is_run=is_run,
        has_own_rows=has_own_rows,
    )


def _names(names: Iterable[str]) -> tuple[str, ...]:
    """Return the names sorted and interned, since thousands of runs use the same few."""
    return tuple(sorted(map(intern, names)))


def _is_users_checkpoint(file: str, naming: Naming) -> bool:
    return naming.step_of(file) is not None and not CHECKPOINT.fullmatch(file)


def _is_save(folder: str, name: str, *, tracked: bool) -> bool:
    found = convention_of(name)
    if found is None:
        return False
    return tracked if found[0].tracked else os.path.basename(folder) == found[0].inside


def _time(path: str) -> float:
    return modified_at(status) if (status := status_of(path)) else 0.0


def _names_a_checkpoint(link: str, naming: Naming) -> bool:
    """Return whether this link is only another name for a checkpoint, like `last`."""
    try:
        target = os.readlink(link)
    except OSError:
        return True
    return naming.step_of(os.path.basename(target.rstrip("/"))) is not None
