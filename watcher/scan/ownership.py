"""Which folders are runs, and which run each log belongs to. Logs often lie outside their run."""

import os
import re
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from watcher.files import names
from watcher.files.errors import BadFile
from watcher.files.run_files import File, Stamp
from watcher.logs.base import Format, Head
from watcher.logs.formats import format_named, log_stamp
from watcher.logs.grouping import first_rows, lone_log
from watcher.model.checkpoint_names import CHECKPOINT
from watcher.model.paths import matches, parts_of
from watcher.model.snapshot import STATE_FILE
from watcher.scan.job_output import JobOutput
from watcher.scan.listing import Listing, Listings, join
from watcher.scan.tree import Tree
from watcher.scan.versions import join_resumed

# Beside numbered checkpoints, a state file in such a folder is a copy of one, not another run.
_COPY = re.compile(r"checkpoint|ckpt|^(best|last|latest|final|merged)(\b|_)", re.IGNORECASE)


class _Opened(Struct, gc=False):
    """A file whose start was read, as it was then."""

    stamp: Stamp
    head: Head


class Ownership:
    """Gives each log to a run, by the user's `logs` or else by asking the log's format."""

    def __init__(self, listings: Listings) -> None:
        self._listings = listings
        self._heads: dict[str, _Opened] = {}
        self._earlier_heads: dict[str, _Opened] = {}
        self._folders: dict[str, str] = {}
        self._output = JobOutput(listings, self)
        self.saves_in: dict[str, str] = {}  # by run, a folder elsewhere that holds its checkpoints
        self.pending: dict[str, float] = {}  # files that are no log until they grow, with times

    def runs(self, tree: Tree) -> dict[str, tuple[str, ...]]:
        """Return each run with the paths of its logs, but for those that make its folder a run."""
        self._folders, self.saves_in = tree.folders, {}
        with_output = []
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
            if listing.output:
                with_output.append(folder)
        for run, files in self._output.owners(with_output, runs).items():
            runs.setdefault(run, []).extend(files)
        runs = join_resumed(runs, lambda log: self.head(log).first_steps)
        self._earlier_heads = {}
        self.pending = {
            path: each.stamp[0] / 1e9
            for path, each in self._heads.items()
            if each.head.may_become_log
        }
        return {run: tuple(logs) for run, logs in runs.items()}

    @property
    def opened(self) -> list[str]:
        """Return the files that had to be opened to tell whether they are logs, or whose."""
        return list(self._heads)

    def reconsider(self, log: str) -> None:
        """Read a file's start again if it has grown, and may now tell more."""
        self._listings.outdated |= self._output.has_grown(log)
        before = self._heads.get(log)
        if before and not before.head.is_final:
            after = self._heads[log] = self._open(log, before)
            self._listings.outdated |= replace(after.head, is_final=False) != before.head

    # What formats may ask, as `Folders`:

    def is_searched(self, folder: str) -> bool:
        return folder in self._folders

    def is_run(self, folder: str) -> bool:
        return bool((listing := self._listing(folder)) and listing.is_run)

    def has_checkpoints(self, folder: str) -> bool:
        return bool((listing := self._listing(folder)) and listing.checkpoints)

    def logs_in(self, folder: str) -> Sequence[str]:
        return listing.logs if (listing := self._listing(folder)) else ()

    def head(self, path: str) -> Head:
        if path not in self._heads:
            self._heads[path] = self._earlier_heads.get(path) or self._open(path, None)
        return self._heads[path].head

    def output_folder(self, output_dir: str, logged_in: str) -> str | None:
        parts = parts_of(os.path.normpath(output_dir))
        if os.path.isabs(output_dir):
            if real := self._real(os.path.normpath(output_dir)):
                return real
            # A container, or another host, mounts the same storage elsewhere.
            tails = ["/".join(parts[start:]) for start in range(1, len(parts) - 1)]
        else:
            tails = ["/".join(parts)]  # of the job's working folder, which is likely above its logs
        tops = list(_upwards(logged_in))
        guesses = [os.path.normpath(join(top, tail)) for tail in tails for top in tops]
        found = [guess for guess in guesses if guess in self._folders]
        others = [guess for guess in found if guess != logged_in and parts != ["."]]
        return next(filter(self.is_run, found), others[0] if others else None)

    def note_saves(self, run: str, folder: str) -> None:
        self.saves_in[run] = folder

    def _listing(self, folder: str) -> Listing | None:
        return self._listings.cached(folder) if folder in self._folders else None

    def _is_part(self, folder: str, listing: Listing) -> bool:
        """Return whether the folder only holds a copy of a checkpoint, or the saves of a run."""
        parent, name = os.path.split(folder)
        if not listing.checkpoints:
            return self.has_checkpoints(parent) and bool(_COPY.search(name))
        if STATE_FILE in listing.named or CHECKPOINT.fullmatch(listing.checkpoints[0]):
            return False
        naming = self._listings.naming_at(folder)
        if not naming.layout.checkpoints:
            return False
        if within := naming.checkpoints_in:
            return parts_of(folder)[-len(within) :] == within
        return name in names.CHECKPOINT_FOLDERS and parent in self._folders

    def _owners(self, folder: str, listing: Listing) -> Iterator[tuple[str, str]]:
        """Yield the run and the path of each log in the folder."""
        by_format: dict[Format, list[str]] = {}
        for name in listing.logs:
            if run := self._by_layout(folder, name):
                yield run, join(folder, name)
            elif found := format_named(name):
                by_format.setdefault(found, []).append(name)
        for found, its_names in by_format.items():
            yield from found.owners(folder, its_names, self)

    def _by_layout(self, folder: str, name: str) -> str | None:
        """Return the run whose `logs` setting names the file."""
        globs = self._listings.naming_at(folder).log_globs
        fitting = [
            run
            for run in (_upwards(folder) if globs else ())
            if run in self._folders
            and any(matches([*parts_of(folder[len(run) :]), name], glob) for glob in globs)
        ]
        return next(filter(self._has_saved, fitting), fitting[0] if fitting else None)

    def _has_saved(self, run: str) -> bool:
        within = "/".join(self._listings.naming_at(run).checkpoints_in)
        places = (join(run, name) for name in (within, *names.CHECKPOINT_FOLDERS))
        return any(map(self.is_run, (run, *places)))

    def _real(self, path: str) -> str | None:
        if path in self._folders:
            return path
        # The path comes from a file and may lead to any mount, so only known links are followed.
        for above in _upwards(path):
            real = self._listings.targets.get(above, above) + path[len(above) :]
            if real in self._folders:
                return real
        return None

    def _open(self, path: str, before: _Opened | None) -> _Opened:
        stamp = log_stamp(path) or (0, 0, 0)
        self._listings.answered()
        if before and before.stamp[:2] == stamp[:2]:
            return before
        folder, name = os.path.split(path)
        keys = self._listings.naming_at(folder).layout.keys
        log = lone_log(File(path, stamp), keys, format_named(name))
        known = before.stamp[1] if before and before.stamp[1] <= stamp[1] else 0
        if names.LIGHTNING_VERSION.search(folder) and not log.format.is_fallback:
            steps = [row.step for row in first_rows(log) if row.loss is not None][:2]
            return _Opened(stamp, Head(True, is_final=len(steps) == 2, first_steps=(*steps,)))
        try:
            return _Opened(stamp, log.format.read_head(log, known))
        except (BadFile, OSError):
            return _Opened(stamp, log.format.unreadable_head)


def _upwards(folder: str) -> Iterator[str]:
    """Yield the folder, then each one above it."""
    yield folder
    while folder != (folder := os.path.dirname(folder)):
        yield folder
