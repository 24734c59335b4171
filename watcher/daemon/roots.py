"""Notices a root that is gone, unreadable, unmounted or hung."""

import time
from collections.abc import Collection, Sequence

import structlog

from watcher.daemon.host_incidents import HostIncidents
from watcher.daemon.reports import SweepDone
from watcher.engine import clock
from watcher.model.paths import fixed_part, is_glob, is_under
from watcher.rules import unreadable
from watcher.settings import Watch
from watcher.store.records import RunRecord

GONE_FOR = 5.0  # `rm -r runs; mkdir runs` is no outage
HUNG_FOR = 120.0
FIRST_SWEEP_HUNG_FOR = 600.0  # a cold walk of a large tree is slow, not hung

log = structlog.get_logger()


class Root:
    """The health of one watched path."""

    def __init__(self, watch: Watch, known: dict[str, int], interval: float) -> None:
        self.watch = watch
        self.known = known  # stored: the roots that were there, and their devices
        self.lost: dict[str, str] = {}
        self.heard_at = time.monotonic()
        self.swept_at: float | None = None
        self.problems: list[str] = []
        self._interval = interval
        self._lost_at: float | None = None
        self._logged: set[str] = set()

    @property
    def prefix(self) -> str:
        """Of the keys of its incidents."""
        return f"root {self.watch.path}\0"

    def swept(
        self,
        report: SweepDone,
        records: Sequence[RunRecord],
        host_incidents: HostIncidents,
        now: float,
    ) -> None:
        """Work out which folders are lost, as opposed to never there or tidied away."""
        unseen = [r for r in records if r.run.path not in report.runs and r.missing_since is None]
        lost = {}
        for root, device in list(self.known.items()):
            if root in report.roots:
                empty = not any(is_under(run, root) for run in report.runs)
                if report.roots[root] != device and _holds(unseen, root) and empty:
                    lost[root] = "it is empty and on another device, so probably unmounted"
            elif root in report.tidied or (report.roots and not is_glob(self.watch.path)):
                del self.known[root]  # deleted from under a glob, or a link now leads elsewhere
            else:
                lost[root] = report.lost.get(root, "it no longer exists")
        for folder, reason in report.lost.items():
            if lost and not report.roots:
                break  # the watched path itself, which is lost already under its real name
            if _holds(unseen, folder) or not (report.roots or report.absent):
                lost.setdefault(folder, reason)
            elif folder not in self._logged:
                self._report_unreadable(
                    folder, reason, host_incidents, now, hides_runs=bool(report.roots)
                )
        self._logged = set(report.lost)
        self.known.update({root: dev for root, dev in report.roots.items() if root not in lost})
        self.lost, self.swept_at = lost, now

    def _report_unreadable(
        self,
        folder: str,
        reason: str,
        host_incidents: HostIncidents,
        now: float,
        *,
        hides_runs: bool,
    ) -> None:
        """A new closed folder may be a new run. One that was always there is `lost+found`."""
        log.warning("cannot watch this yet", path=folder, cause=reason)
        if hides_runs and self.swept_at and unreadable.RULE.of(self.watch.rules).enabled:
            summary = f"Cannot look into this new folder: {reason}. A run in it is not watched."
            host_incidents.notify("unreadable", "unreadable", summary, now, folder, self.watch)

    def hides(self, record: RunRecord) -> bool:
        return any(_holds([record], folder) for folder in self.lost)

    def judge(
        self, records: Collection[RunRecord], host_incidents: HostIncidents, now: float
    ) -> None:
        settings, monotonic = unreadable.RULE.of(self.watch.rules), time.monotonic()
        patience = settings.after or (HUNG_FOR if self.swept_at else FIRST_SWEEP_HUNG_FOR)
        troubles = self.lost
        if hung := monotonic - self.heard_at - self._interval > patience:
            troubles = troubles or {self.watch.path: "the filesystem is not answering"}
            self._lost_at = self._lost_at or self.heard_at
        elif troubles:
            self._lost_at = self._lost_at or monotonic
            if monotonic - self._lost_at < (settings.after or GONE_FOR):
                return
        elif not self.swept_at:
            return
        mine = (
            [r for r in records if r.watch == self.watch.path and r.run.active] if troubles else []
        )
        faults = {
            folder: unreadable.lost_root(
                folder, reason, sum(hung or _holds([each], folder) for each in mine)
            )
            for folder, reason in _merged(troubles, self.watch.path).items()
        }
        self.problems = [fault.message for fault in faults.values()]
        reported = {key.removeprefix(self.prefix) for key in host_incidents.keys(self.prefix)}
        for folder in reported | faults.keys():
            fault = faults.get(folder) if settings.enabled else None
            host_incidents.report(self.prefix + folder, folder, fault, now, [self.watch.path])

    def discount_outage(self, records: Sequence[RunRecord], now: float) -> None:
        """Storage that was away held up training too, so its runs get that time back."""
        if self._lost_at is not None and not self.lost:
            for record in records:
                clock.discount_outage(record.run, time.monotonic() - self._lost_at, now)
            self._lost_at = None


def _merged(lost: dict[str, str], pattern: str) -> dict[str, str]:
    """When the storage under a glob goes, all its matches are one loss."""
    return {fixed_part(pattern): next(iter(lost.values()))} if len(lost) > 1 else lost


def _holds(records: Sequence[RunRecord], folder: str) -> bool:
    return any(is_under(r.run.path, folder) or is_under(r.found_as, folder) for r in records)
