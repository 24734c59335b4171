"""The runs under one watched path: finding them, hearing of their changes, and looking at them."""

import os
from collections.abc import Callable, Collection

from watcher.daemon.scanner.claims import Claims
from watcher.daemon.scanner.reads import Reads
from watcher.files.names import INCOMPLETE_MARK
from watcher.files.run_files import RunFiles
from watcher.scan.discovery import Finder
from watcher.scan.events import Event
from watcher.scan.listing import join
from watcher.scan.polling import Poller, live_logs
from watcher.scan.schedule import RUN_LOOKS, Look, Schedule
from watcher.scan.subscriptions import Subscriptions

_FEW_RUNS = 100  # with no more than these, even those that are over keep their files watched


class ScannedRuns:
    def __init__(
        self,
        finder: Finder,
        schedule: Schedule,
        claims: Claims,
        reads: Reads,
        wake: Callable[[Event | None], None],
    ) -> None:
        self._finder, self._schedule, self._claims, self._reads = finder, schedule, claims, reads
        self._poller = Poller(finder, schedule)
        self._subscriptions = Subscriptions(finder.listings, wake)
        self._followed: set[str] = set()  # whose files are watched

    def hear(self, event: Event) -> None:
        """Make due the look that a file event calls for."""
        schedule = self._schedule
        path = join(event.path, event.name) if event.name else event.path
        logging = self._subscriptions.logs.get(path)
        files = self._poller.files_of(logging) if logging else None
        if files and any(log.path == path for log in live_logs(files)):
            schedule.log_grew(files.run)
        elif logging:  # a glance would leave this one out
            schedule.add(Look.INSPECT, logging)
        elif event.removed and event.name != INCOMPLETE_MARK:
            schedule.add(Look.SHRUNK_PLACE, path)
            schedule.add(Look.SHRUNK_PLACE, os.path.dirname(path))
            if not event.name and event.path in self._finder.tree.entrances:
                schedule.add(Look.CHANGED_PLACE, event.path)
        else:
            if run := self._poller.run_of(event.path):
                schedule.add(Look.INSPECT, run)
            schedule.add(Look.CHANGED_PLACE, event.path)
            schedule.add(Look.CHANGED_PLACE, path)

    def places_due(self) -> list[str]:
        return [*self._poller.places_due(), *self._schedule.take(Look.SHRUNK_PLACE)]

    def check_place(self, path: str) -> None:
        if run := self._poller.check_place(path):
            self._schedule.add(Look.INSPECT, run)

    def locate(self) -> set[str]:
        """Work out anew which runs there are. Returns those to inspect."""
        finder, claims = self._finder, self._claims
        logs, found_as = finder.runs, finder.found_as
        finder.locate()
        for run in claims.update(finder.runs, finder.found_as):
            self._reads.forget(run)
            self._schedule.forget(run)
            self._leave(run)
        due = set(self._poller.located(claims.mine))
        due.update(
            run
            for run in claims.mine
            if logs.get(run) != finder.runs[run] or found_as[run] != finder.found_as[run]
        )
        # Whatever changed before its watch was on made no event.
        for path in self._subscriptions.follow_tree(list(finder.ownership.pending), claims.others):
            if path not in due:
                self._schedule.add(Look.CHANGED_PLACE, path)
        return due

    def look_at_due(self, is_stopping: Callable[[], bool]) -> None:
        """Take every look at a run that is due by now."""
        for look in RUN_LOOKS:
            for run in self._schedule.take(look):
                if is_stopping():
                    return
                if look is Look.PEEK:
                    self._schedule.peeked(run, is_urgent=self._poller.peek(run))
                elif look is not Look.WEIGHTS:
                    self.look(run, look)
                elif self._reads.have_weights_changed(run):
                    self.look(run, Look.READ)

    def look(self, run: str, look: Look, *, in_progress: bool = False) -> None:
        """Glance at the run or inspect it, and read it if it has changed or `look` is a read."""
        schedule, poller = self._schedule, self._poller
        is_live = in_progress or schedule.has_changed_lately(run)
        inspect = look is not Look.GLANCE or run in schedule.waiting(Look.BACKLOG)
        inspect = inspect or (is_live and poller.files_of(run) is None)
        schedule.cancel(run, Look.PEEK, Look.GLANCE, Look.BACKLOG)
        if inspect:
            schedule.cancel(run, Look.INSPECT)
        if run in self._reads.under_way or run not in self._claims.mine:
            return
        # Such a log would only use up its event at once, so it takes its next turn without one.
        is_busy = not inspect and poller.keeps_growing(run)
        if not is_busy:
            self._subscriptions.renew(run)
        files = poller.inspect(run) if inspect else poller.glance(run)
        if files:
            self._read(files, look)
        if is_busy:
            schedule.log_grew(run)
        elif files:
            self._follow_or_release(files, in_progress=in_progress)

    def _read(self, files: RunFiles, look: Look) -> None:
        run = files.run
        listing = self._finder.listings.cached(run)  # a run that is a file has none
        if listing or run not in self._finder.tree.folders:
            self._reads.read(files, listing.inode if listing else 0, even_if_same=look is Look.READ)

    def _follow_or_release(self, files: RunFiles, *, in_progress: bool) -> None:
        run, schedule = files.run, self._schedule
        is_live = in_progress or run in self._followed or schedule.has_changed_lately(run)
        if is_live or self._reads.is_recent(run) or len(self._claims.mine) <= _FEW_RUNS:
            self._followed.add(run)
            if self._subscriptions.follow_run(files):
                schedule.add(Look.INSPECT, run)
        else:
            self._poller.release(run)

    def release_all_but(self, in_progress: Collection[str]) -> None:
        """In a large fleet, stop watching the files of runs that have come to rest."""
        if len(self._claims.mine) > _FEW_RUNS:
            for run in self._followed.difference(in_progress):
                if not self._schedule.has_changed_lately(run):
                    self._leave(run)

    def close(self) -> None:
        self._subscriptions.close()

    def _leave(self, run: str) -> None:
        self._followed.discard(run)
        self._poller.release(run)
        self._subscriptions.leave_run(run)
