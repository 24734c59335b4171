"""The runs under one watched path: finding them, and looking at each when there is cause."""

import os
from collections.abc import Callable, Collection

from watcher.checkpoints.weights.verifier import is_in_progress
from watcher.daemon.scanner.claims import Claims
from watcher.daemon.scanner.pacing import Pacer
from watcher.daemon.scanner.reads import Reads
from watcher.files.names import INCOMPLETE_MARK
from watcher.scan.discovery import Finder
from watcher.scan.events import Event
from watcher.scan.listing import join
from watcher.scan.polling import Poller, live_logs
from watcher.scan.subscriptions import Subscriptions

_FEW_RUNS = 100  # with no more than these, even those that are over keep their files watched


class ScannedRuns:
    def __init__(
        self,
        finder: Finder,
        poller: Poller,
        claims: Claims,
        reads: Reads,
        pacer: Pacer,
        wake: Callable[[Event | None], None],
    ) -> None:
        self._finder, self._poller, self._claims = finder, poller, claims
        self._reads, self._pacer = reads, pacer
        self._subscriptions = Subscriptions(finder.listings, wake)
        self._followed: set[str] = set()  # whose files are watched
        self._waiting: set[str] = set()  # for the pacer
        self.changed: set[str] = set()  # to inspect at once
        self.changed_places: set[str] = set()  # to check soon
        self.shrunk_places: set[str] = set()  # to check at the next sweep

    def hear(self, event: Event) -> None:
        path = join(event.path, event.name) if event.name else event.path
        logging = self._subscriptions.logs.get(path)
        files = self._poller.files_of(logging) if logging else None
        if files and any(log.path == path for log in live_logs(files)):
            self._waiting.add(files.run)
            self._pacer.changed(files.run, files.logs)
        elif logging:  # a glance would leave this one out
            self.changed.add(logging)
        elif event.removed and event.name != INCOMPLETE_MARK:
            self.shrunk_places.update((path, os.path.dirname(path)))
            if not event.name and event.path in self._finder.tree.entrances:
                self.changed_places.add(event.path)
        else:
            run = self._poller.run_of(event.path)
            if run:
                self.changed.add(run)
            self.changed_places.update((event.path, path))

    def check_place(self, path: str) -> None:
        if run := self._poller.check_place(path):
            self.changed.add(run)

    def locate(self) -> list[str]:
        """Work out anew which runs there are. Returns those to inspect, the latest last."""
        finder, claims = self._finder, self._claims
        logs, found_as = finder.runs, finder.tree.folders
        finder.locate()
        for run in claims.update(finder.runs, finder.tree.folders):
            self._reads.forget(run)
            self._pacer.forget(run)
            self._leave(run)
        due = set(self._poller.located(claims.mine))
        due.update(
            run
            for run in claims.mine
            if logs.get(run) != finder.runs[run] or found_as[run] != finder.tree.folders[run]
        )
        # Whatever changed before its watch was on made no event.
        watched = self._subscriptions.follow_tree(list(finder.ownership.pending), claims.others)
        self.changed_places.update(path for path in watched if path not in due)
        return sorted(due, key=lambda run: getattr(finder.listings.known[run], "stamp", ()))

    def look(self, run: str, *, inspect: bool, in_progress: bool = False) -> None:
        waited = run in self._waiting
        self._waiting.discard(run)
        if run in self._reads.under_way or run not in self._claims.mine:
            self._reads.give_up(run)
            self._pacer.forget(run)
            return
        self._subscriptions.renew(run)
        files = self._poller.inspect(run) if inspect else self._poller.glance(run)
        found = None
        if files and (listing := self._finder.listings.cached(run)):
            found = self._reads.read(files, listing.inode)
        elif inspect:
            self._reads.give_up(run)
        if found or waited:
            self._pacer.read(run)
        if files is None:
            return
        is_live = in_progress or run in self._followed or self._poller.has_changed_lately(run)
        if is_live or (found and is_in_progress(found)) or len(self._claims.mine) <= _FEW_RUNS:
            self._followed.add(run)
            if self._subscriptions.follow_run(files):
                self.changed.add(run)
        else:
            self._poller.release(run)

    def release_all_but(self, in_progress: Collection[str]) -> None:
        if len(self._claims.mine) > _FEW_RUNS:
            for run in self._followed.difference(in_progress):
                if not self._poller.has_changed_lately(run):
                    self._leave(run)

    def close(self) -> None:
        self._subscriptions.close()

    def _leave(self, run: str) -> None:
        self._followed.discard(run)
        self._poller.release(run)
        self._subscriptions.leave_run(run)
