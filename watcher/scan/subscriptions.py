"""Chooses the paths to watch for events: every searched folder, and the files of live runs."""

import os
from collections.abc import Callable, Container

from watcher.files import names
from watcher.files.run_files import RunFiles
from watcher.frameworks.catalog import CONVENTIONS
from watcher.logs.formats import is_log_name
from watcher.model.snapshot import STATE_FILE
from watcher.scan.events import Event, Interest, open_events
from watcher.scan.listing import Listing, Listings

_MAX_FOLDERS = 30_000  # the latest to change; the user's other programs need watches too
_MAX_CHECKPOINTS = 64  # of one run; a rerun writes over them in place
_MAX_LOGS = 16
_MARKS = {each.mark for each in CONVENTIONS} | {names.INCOMPLETE_MARK, *names.COMPLETE_MARKS}
_NAMES = {STATE_FILE, *_MARKS}


class Subscriptions:
    def __init__(self, listings: Listings, wake: Callable[[Event | None], None]) -> None:
        self._listings = listings
        self._naming = listings.naming_at("/")  # one watched path has one layout
        self._events = open_events(self._matters, wake)
        self._files: dict[str, dict[str, Interest]] = {}  # by live run
        self.logs: dict[str, str] = {}  # each watched log's run

    def follow_tree(self, pending: list[str], others: Container[str]) -> list[str]:
        """Watch the searched folders, but for `others`. Returns the paths that were unwatched."""
        known = self._listings.known.items()
        folders = {at: each for at, each in known if isinstance(each, Listing) and at not in others}
        if len(folders) > _MAX_FOLDERS:
            latest = sorted(folders, key=lambda folder: folders[folder].stamp)[-_MAX_FOLDERS:]
            folders = {folder: folders[folder] for folder in latest}
        of_runs = {path for files in self._files.values() for path in files}
        self._events.unwatch(set(self._events.watched) - {*folders, *of_runs, *pending})
        new = [path for path in pending if self._watch(path, Interest.NEXT_WRITE, path)]
        return new + [
            at for at in folders if at not in of_runs and self._watch(at, Interest.FOLDER, at)
        ]

    def follow_run(self, files: RunFiles) -> bool:
        """Watch a run's files. Returns whether one may have changed unheard since `files`."""
        run = files.run
        saves = [(s.written_at, os.path.dirname(s.path)) for s in files.states if s.in_checkpoint]
        saves += [(save.written_at, save.path) for save in files.unfinished]
        saves += [(save.written_at, save.path) for save in files.other_unfinished]
        wanted = {path: Interest.FOLDER for _, path in sorted(saves)[-_MAX_CHECKPOINTS:]}
        wanted |= {
            state.path: Interest.REWRITE for state in files.states if not state.in_checkpoint
        }
        # Closing a log that is watched by itself would only make a second event.
        wanted[run] = Interest.ENTRIES if files.logs else Interest.FOLDER
        logs = sorted(files.logs, key=lambda log: log.stamp)[-_MAX_LOGS:]
        wanted |= {log.path: Interest.NEXT_WRITE for log in logs}
        self._drop(self._files.get(run, {}).keys() - wanted.keys())
        self._files[run] = wanted
        self.logs |= {log.path: run for log in logs}
        return sum(self._watch(path, interest, run) for path, interest in wanted.items()) > 0

    def renew(self, run: str) -> None:
        """Watch the run's logs for one more write. Call it before each look at them."""
        for path in self._files.get(run, ()) if self.logs else ():
            if path in self.logs and path not in self._events.watched:
                self._watch(path, Interest.NEXT_WRITE, run)

    def leave_run(self, run: str) -> None:
        """Stop watching the run's files, and watch only its folder."""
        if files := self._files.pop(run, None):
            self._drop(files.keys() - {run})
            self._watch(run, Interest.FOLDER, run)

    def close(self) -> None:
        self._events.unwatch(list(self._events.watched))

    def _drop(self, paths: set[str]) -> None:
        self._events.unwatch(paths)
        for path in paths:
            self.logs.pop(path, None)

    def _watch(self, path: str, interest: Interest, within: str) -> bool:
        folder = self._listings.cached(within)
        is_new = self._events.watch(path, interest, folder.inode if folder else 0)
        if is_new:
            self._listings.answered()
        return is_new

    def _matters(self, name: str) -> bool:
        if name in _NAMES or name.endswith(".ckpt") or is_log_name(name):
            return True
        return self._naming.may_be_log(name) or self._naming.step_of(name) is not None
