"""Notices a root that is gone, unreadable, unmounted or hung."""

import time
from collections.abc import Collection, Sequence

import structlog

from watcher.daemon.concerns import Concerns
from watcher.daemon.reports import Swept
from watcher.daemon.territory import is_glob, is_under
from watcher.engine import clock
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
        self.problem: str | None = None
        self._interval = interval
        self._lost_at: float | None = None
        self._logged: set[str] = set()

    @property
    def key(self) -> str:
        return f"root {self.watch.path}"

    def swept(self, report: Swept, records: Sequence[RunRecord], now: float) -> None:
        """Work out which folders are lost, as opposed to never there or tidied away."""
        unseen = [r for r in records if r.run.path not in report.runs and r.missing_since is None]
        lost = {}
        for root, device in list(self.known.items()):
            emptied = _holds(unseen, root) and not any(is_under(run, root) for run in report.runs)
            if root in report.roots:
                if emptied and report.roots[root] != device:
                    lost[root] = "it is empty and on another device, so probably unmounted"
            elif is_glob(self.watch.path) and not _holds([r for r in unseen if r.run.active], root):
                del self.known[root]
            elif report.roots and not is_glob(self.watch.path):
                del self.known[root]  # a symlink that now leads elsewhere
            else:
                lost[root] = report.lost.get(root, "it no longer exists")
        for folder, reason in report.lost.items():
            if _holds(unseen, folder) or (not report.roots and not report.absent and not lost):
                lost.setdefault(folder, reason)
            elif folder not in self._logged and not lost:
                log.warning("cannot watch this yet", path=folder, cause=reason)
        self._logged = set(report.lost)
        self.known.update({root: dev for root, dev in report.roots.items() if root not in lost})
        self.lost, self.swept_at = lost, now

    def hides(self, record: RunRecord) -> bool:
        return any(_holds([record], folder) for folder in self.lost)

    def judge(self, records: Collection[RunRecord], concerns: Concerns, now: float) -> None:
        settings, monotonic = self.watch.rules.unreadable, time.monotonic()
        quiet_for = monotonic - self.heard_at - self._interval
        patience = settings.after or (HUNG_FOR if self.swept_at else FIRST_SWEEP_HUNG_FOR)
        if quiet_for > patience:
            path, reason = self.watch.path, "the filesystem is not answering"
            self._lost_at = self._lost_at or self.heard_at
        elif self.lost:
            path, reason = next(iter(self.lost.items()))
            self._lost_at = self._lost_at or monotonic
            if monotonic - self._lost_at < (settings.after or GONE_FOR):
                return
        else:
            if self.swept_at and (self.problem or concerns.is_open(self.key)):
                concerns.report(self.key, self.watch.path, None, now)
            self.problem = None
            return
        mine = [each for each in records if each.watch == self.watch.path and each.run.active]
        running = [each for each in mine if not self.lost or self.hides(each)]
        fault = unreadable.lost_root(path, reason, len(running))
        self.problem = fault.message
        concerns.report(
            self.key, self.watch.path, fault if settings.enabled else None, now, [self.watch.path]
        )

    def forgive(self, records: Sequence[RunRecord], now: float) -> None:
        """Storage that was away held up training too, so its runs get that time back."""
        if self._lost_at is not None and not self.lost:
            for record in records:
                clock.excuse(record.run, time.monotonic() - self._lost_at, now)
            self._lost_at = None


def _holds(records: Sequence[RunRecord], folder: str) -> bool:
    return any(is_under(r.run.path, folder) or is_under(r.found_as, folder) for r in records)
