"""Which folders are runs, and which run each log belongs to. Logs often lie outside their run."""

import os
import re
from collections.abc import Iterator

from msgspec import Struct

from watcher.files import names
from watcher.files.content import bytes_or_empty, read_text, status_of
from watcher.files.errors import BadFile
from watcher.logs.tensorboard import logged_output_dir
from watcher.model.checkpoint_names import CHECKPOINT
from watcher.model.observation import STATE_FILE
from watcher.model.paths import parts_of
from watcher.scan.listing import Listing, Listings, join
from watcher.scan.tree import Tree

# Beside numbered checkpoints, a state file in such a folder is a copy of one, not another run.
_COPY = re.compile(r"checkpoint|ckpt|^(best|last|latest|final|merged)(\b|_)", re.IGNORECASE)
_WRITER = re.compile(r"tfevents\.\d+\.(.+\.\d+)\.\d+$")  # host and pid
_STEP_COLUMN = re.compile(rb'(^|[,;\t])[" ]*(global_)?step[" ]*([,;\t\r]|$)', re.IGNORECASE)
_HEADER_LINES = 6  # a title may come first
_SHORT_BYTES = 256
_HEAD_WRITTEN_BYTES = 16384  # Trainer's arguments come first, and take about 5 kB


class _Head(Struct, gc=False):
    size: int
    written_at: float
    is_empty: bool
    is_log: bool
    output_dir: str | None = None

    @property
    def verdict(self) -> tuple[object, ...]:
        return self.is_empty, self.is_log, self.output_dir


class Ownership:
    def __init__(self, listings: Listings) -> None:
        self._listings = listings
        self._heads: dict[str, _Head] = {}
        self._earlier_heads: dict[str, _Head] = {}
        self._folders: dict[str, str] = {}
        self.pending: dict[str, float] = {}  # files that are no log until they grow, with times

    def runs(self, tree: Tree) -> dict[str, tuple[str, ...]]:
        """Each run, with the paths of its logs other than the LOGS in its own folder."""
        self._folders = tree.folders
        self._earlier_heads, self._heads = self._heads, {}
        runs: dict[str, list[str]] = {}
        for folder in tree.folders:
            listing = self._listings.known[folder]
            assert isinstance(listing, Listing)
            if listing.is_run and (folder in tree.roots or not self._is_part(folder, listing)):
                runs.setdefault(folder, [])
            if listing.logs:
                for run, log in self._owners(folder, listing):
                    runs.setdefault(run, []).append(log)
        self._earlier_heads = {}
        self.pending = {at: head.written_at for at, head in self._heads.items() if head.is_empty}
        return {run: tuple(logs) for run, logs in runs.items()}

    @property
    def opened(self) -> list[str]:
        """The files that had to be opened to tell whether they are logs, or whose."""
        return list(self._heads)

    def reconsider(self, log: str) -> None:
        """The file may have grown."""
        before = self._heads.get(log)
        if before and before.output_dir is None and before.size < _HEAD_WRITTEN_BYTES:
            after = self._heads[log] = self._read_head(log, before)
            self._listings.outdated |= after.verdict != before.verdict

    def _listing(self, folder: str) -> Listing | None:
        return self._listings.cached(folder) if folder in self._folders else None

    def _is_run(self, folder: str) -> bool:
        return bool((listing := self._listing(folder)) and listing.is_run)

    def _is_part(self, folder: str, listing: Listing) -> bool:
        """Whether it only holds a copy of a checkpoint, or the checkpoints of the run above."""
        parent, name = os.path.split(folder)
        if not listing.checkpoints:
            above = self._listing(parent)
            return bool(above and above.checkpoints and _COPY.search(name))
        if STATE_FILE in listing.named or CHECKPOINT.fullmatch(listing.checkpoints[0]):
            return False
        naming = self._listings.naming_at(folder)
        if not naming.layout.checkpoints:
            return False
        if within := naming.checkpoints_in:
            return parts_of(folder)[-len(within) :] == within
        return name in names.CHECKPOINT_FOLDERS and parent in self._folders

    def _owners(self, folder: str, listing: Listing) -> Iterator[tuple[str, str]]:
        output_dir = None
        for name in listing.logs:  # by time, so a file with no arguments follows its launch
            path = join(folder, name)
            if run := self._by_layout(folder, name):
                yield run, path
            elif name == names.LIGHTNING_CSV:
                if names.LIGHTNING_VERSION.search(folder) or self._head(path).is_log:
                    yield folder, path
            elif names.is_event_file(name) and not self._is_aside(folder, name):
                if not (run := self._by_place(folder)) and self._head(path).is_log:
                    output_dir = self._head(path).output_dir or output_dir
                    run = self._by_arguments(folder, output_dir) or self._by_name(
                        folder, is_trainers=output_dir is not None
                    )
                if run:
                    yield run, path

    def _by_layout(self, folder: str, name: str) -> str | None:
        globs = self._listings.naming_at(folder).log_globs
        fitting = [
            run
            for run in (_upwards(folder) if globs else ())
            if run in self._folders
            and any(names.matches([*parts_of(folder[len(run) :]), name], glob) for glob in globs)
        ]
        return next(filter(self._has_saved, fitting), fitting[0] if fitting else None)

    def _has_saved(self, run: str) -> bool:
        within = "/".join(self._listings.naming_at(run).checkpoints_in)
        places = (join(run, name) for name in (within, *names.CHECKPOINT_FOLDERS))
        return any(map(self._is_run, (run, *places)))

    def _is_aside(self, folder: str, name: str) -> bool:
        """`add_scalars` and `add_hparams` write to folders below their process's main file."""
        if names.SIDE_FOLDER.search(folder):
            return True
        above, writer = self._listing(os.path.dirname(folder)), _WRITER.search(name)
        if not (above and writer) or self._is_run(folder):
            return False
        return any(f".{writer[1]}." in other for other in above.logs)

    def _by_place(self, folder: str) -> str | None:
        """The usual cases, which need no file opened."""
        if self._is_run(folder) or names.LIGHTNING_VERSION.search(folder):
            return folder
        ending = names.TRAINER_LAUNCH.search(folder) or names.LOG_FOLDER.search(folder)
        run = folder[: ending.start()] if ending else None
        return run if run and self._is_run(run) else None

    def _by_arguments(self, folder: str, output_dir: str | None) -> str | None:
        # Trainer's default place tells more than arguments, which a copy or a rename outdates.
        if not output_dir or names.TRAINER_LAUNCH.search(folder):
            return None
        parts = parts_of(os.path.normpath(output_dir))
        if os.path.isabs(output_dir):
            if real := self._real(os.path.normpath(output_dir)):
                return real
            # A container, or another host, mounts the same storage elsewhere.
            tails = ["/".join(parts[start:]) for start in range(1, len(parts) - 1)]
        else:
            tails = ["/".join(parts)]  # of the job's working folder, which is likely above its logs
        guesses = [os.path.normpath(join(top, tail)) for tail in tails for top in _upwards(folder)]
        found = [guess for guess in guesses if guess in self._folders]
        others = [guess for guess in found if guess != folder and parts != ["."]]
        return next(filter(self._is_run, found), others[0] if others else None)

    def _real(self, path: str) -> str | None:
        if path in self._folders:
            return path
        # The path comes from a file and may lead to any mount, so only known links are followed.
        for above in _upwards(path):
            real = self._listings.targets.get(above, above) + path[len(above) :]
            if real in self._folders:
                return real
        return None

    def _by_name(self, folder: str, *, is_trainers: bool) -> str | None:
        # A bare SummaryWriter names its folders as Trainer does, but each is another experiment.
        launch = names.TRAINER_LAUNCH.search(folder) if is_trainers else None
        ending = launch or names.LOG_FOLDER.search(folder)
        if ending and (run := folder[: ending.start()]) in self._folders:
            return run
        parent = os.path.dirname(folder)
        beside_checkpoints = (above := self._listing(parent)) and above.checkpoints
        return None if beside_checkpoints and not is_trainers else folder

    def _head(self, path: str) -> _Head:
        if path not in self._heads:
            self._heads[path] = self._earlier_heads.get(path) or self._read_head(path, None)
        return self._heads[path]

    def _read_head(self, path: str, before: _Head | None) -> _Head:
        status = status_of(path)
        size, at = (status.st_size, status.st_mtime) if status else (0, 0.0)
        self._listings.answered()
        if before and before.size == size:
            return before
        if path.endswith(names.LIGHTNING_CSV):
            return _Head(size, at, is_empty=not size, is_log=_has_steps(path))
        if size < _SHORT_BYTES and size <= _opening_bytes(path):
            return _Head(size, at, is_empty=True, is_log=False)
        return _Head(size, at, is_empty=False, is_log=True, output_dir=logged_output_dir(path))


def _opening_bytes(event_file: str) -> int:
    """Its first record names only the format: a length, the content, and a checksum of each."""
    return 16 + int.from_bytes(bytes_or_empty(event_file, count=8), "little")


def _has_steps(table: str) -> bool:
    """Many a metrics.csv holds final scores, or is no part of training at all."""
    try:
        lines = read_text(table, count=_HEAD_WRITTEN_BYTES).splitlines()
    except (BadFile, OSError):
        return False
    return any(map(_STEP_COLUMN.search, lines[:_HEADER_LINES]))


def _upwards(folder: str) -> Iterator[str]:
    """The folder, then each one above it."""
    yield folder
    while folder != (folder := os.path.dirname(folder)):
        yield folder
