"""Notices a root that is gone, unreadable, unmounted or hung."""

import os
from collections.abc import Collection, Container, Iterable
from functools import cache

import structlog

from watcher.daemon.host_incidents import HostIncidents
from watcher.daemon.reports import ScanDone
from watcher.engine.step import discount_outage
from watcher.model.clock import Clock
from watcher.model.disk import Disk
from watcher.model.paths import fixed_part, is_glob
from watcher.rules import stall, unreadable
from watcher.settings import Watch
from watcher.store.records import RunRecord

GONE_FOR = 5.0  # `rm -r runs; mkdir runs` is no outage
HUNG_FOR = 120.0  # with no answer to any call
FIRST_SCAN_HUNG_FOR = 600.0  # a cold listing of a huge folder is slow, not hung
_STALL_MARGIN = 1.0  # between the two clocks
_ROOT = "root "  # an incident's key goes on with the watched path, a NUL and the lost folder
_NEW_FOLDER = "Cannot look into this new folder: {}. A run in it is not watched."

log = structlog.get_logger()


class Root:
    """Holds the health of one watched path. Of all this, its scanner changes only `heard_at`."""

    def __init__(self, watch: Watch, known: dict[str, int], interval: float, clock: Clock) -> None:
        self._clock = clock
        self.watch = watch
        self.known = known  # stored: the roots that were there, and their devices
        self.lost: dict[str, str] = {}
        self.absent = False  # it does not exist, and never did
        self.disks: dict[str, Disk] = {}  # by run
        self.heard_at = self._clock.monotonic()
        self.scanned_at: float | None = None
        self.stalls_at: dict[str, float] = {}  # by run, monotonic: unless something changes
        self.problems: list[str] = []
        self._interval = interval
        self._lost_at: float | None = None
        self._outage = 0.0  # seconds of hanging that the runs have yet to get back
        self._logged: set[str] = set()

    def scanned(
        self,
        report: ScanDone,
        records: Collection[RunRecord],
        host_incidents: HostIncidents,
        now: float,
    ) -> None:
        """Work out which folders are lost, as opposed to never there or tidied away."""
        # Sets of folders, since there may be a root for each of ten thousand runs.
        with_runs = cache(lambda: _folders_above(report.runs))
        with_unseen = cache(
            lambda: _folders_above(
                path
                for each in records
                if each.run.path not in report.runs and each.missing_since is None
                for path in (each.run.path, each.found_as)
            )
        )
        lost = {}
        for root, device in [*self.known.items()] if self.known != report.roots else ():
            if root in report.roots:
                if (
                    report.roots[root] != device
                    and root in with_unseen()
                    and root not in with_runs()
                ):
                    lost[root] = "it is empty and on another device, so probably unmounted"
            elif root in report.tidied or (report.roots and not is_glob(self.watch.path)):
                del self.known[root]  # deleted from under a glob, or a link now leads elsewhere
            else:
                lost[root] = report.lost.get(root, "it no longer exists")
        for folder, reason in report.lost.items():
            if lost and not report.roots:
                break  # the watched path itself, which is lost already under its real name
            if folder in with_unseen() or not (report.roots or report.absent):
                lost.setdefault(folder, reason)
            elif folder not in self._logged:
                log.warning("cannot watch this yet", path=folder, cause=reason)
                # A new closed folder may be a new run. One that was always there is `lost+found`.
                rule = unreadable.RULE
                if report.roots and self.scanned_at and rule.of(self.watch.rules).enabled:
                    text = _NEW_FOLDER.format(reason)
                    host_incidents.notify(rule.name, rule.name, text, now, folder, self.watch)
        self._logged = set(report.lost)
        if self.known != report.roots:
            self.known.update({root: dev for root, dev in report.roots.items() if root not in lost})
        self.lost, self.absent = lost, not (report.roots or lost)
        if self.scanned_at or not report.unread:
            self.scanned_at = now
        settings, monotonic = stall.RULE.of(self.watch.rules), self._clock.monotonic()
        self.stalls_at = {
            run.path: monotonic - run.timer.overdue(settings, now) - _STALL_MARGIN
            for run in (each.run for each in records if settings.enabled)
            if not run.dormant and run.active and not run.stalled
        }
        self._discount_outage(records, now)

    def _discount_outage(self, records: Iterable[RunRecord], now: float) -> None:
        """Give the runs back the time for which their storage was away, which held them up too."""
        if self.lost:
            return
        seconds = self._outage + (self._clock.monotonic() - self._lost_at if self._lost_at else 0.0)
        self._outage, self._lost_at = 0.0, None
        for record in records if seconds else ():
            discount_outage(record.run, seconds, now)

    def hides(self, record: RunRecord) -> bool:
        """Return whether the run lies in a folder that is lost."""
        return bool(self.lost) and _lies_in(record, self.lost)

    def judge(
        self, records: Collection[RunRecord], host_incidents: HostIncidents, now: float
    ) -> None:
        """Open an incident for each folder that has been lost or hung long enough, or end it."""
        settings, monotonic = unreadable.RULE.of(self.watch.rules), self._clock.monotonic()
        patience = settings.after or (HUNG_FOR if self.scanned_at else FIRST_SCAN_HUNG_FOR)
        troubles = self.lost
        if hung := monotonic - self.heard_at - self._interval > patience:
            troubles = troubles or {self.watch.path: "the filesystem is not answering"}
            self._lost_at = self._lost_at or self.heard_at
        elif troubles:
            self._lost_at = self._lost_at or monotonic
            if monotonic - self._lost_at < (settings.after or GONE_FOR):
                return
        elif self._lost_at is not None:  # the rest of the scan is no part of the outage
            self._outage, self._lost_at = self._outage + monotonic - self._lost_at, None
        if not (troubles or self.scanned_at or self.problems):
            return
        mine = (
            [r for r in records if r.watch == self.watch.path and r.run.active] if troubles else []
        )
        faults = {
            folder: unreadable.lost_root(
                folder, reason, sum(hung or _lies_in(each, (folder,)) for each in mine)
            )
            for folder, reason in _merged(troubles, self.watch.path).items()
        }
        self.problems = [fault.message for fault in faults.values()]
        prefix = f"{_ROOT}{self.watch.path}\0"
        for folder in host_incidents.open_under(prefix) | faults.keys():
            fault = faults.get(folder) if settings.enabled else None
            host_incidents.report(prefix + folder, folder, fault, now, [self.watch.path])


def drop_unwatched(watched: Container[str], host_incidents: HostIncidents, now: float) -> None:
    for name in host_incidents.open_under(_ROOT):
        if name.partition("\0")[0] not in watched:
            host_incidents.drop(_ROOT + name, "the path is no longer watched", now)


def _merged(lost: dict[str, str], pattern: str) -> dict[str, str]:
    """Return one loss in place of many, as when the storage under a glob goes."""
    return {fixed_part(pattern): next(iter(lost.values()))} if len(lost) > 1 else lost


def _lies_in(record: RunRecord, folders: Container[str]) -> bool:
    return any(each in folders for each in _folders_above((record.run.path, record.found_as)))


def _folders_above(paths: Iterable[str]) -> set[str]:
    """Return the paths, and every folder above them."""
    folders: set[str] = set()
    for path in paths:
        folder = path
        while folder not in folders:
            folders.add(folder)
            folder = os.path.dirname(folder)
    return folders
