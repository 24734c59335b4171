"""The daemon's own health, for `status`, the page, the heartbeat and systemd."""

from collections.abc import Collection

from watcher.daemon.dispatcher import Dispatcher
from watcher.daemon.host_incidents import DELIVERY_KEY, HostIncidents
from watcher.daemon.roots import Root
from watcher.model.incident import DELIVERY, INTERNAL_ERROR, STATE, Fault, Severity
from watcher.model.status import DestinationHealth, Health
from watcher.model.text import duration
from watcher.store.records import HealthReport
from watcher.store.store import Store

WRITTEN_EVERY = 10.0
FAILING_WARNING, FAILING_CRITICAL = 60.0, 15 * 60.0
_STUCK_AFTER = 120.0


class HealthCheck:
    def __init__(
        self, store: Store, dispatcher: Dispatcher, host_incidents: HostIncidents, started_at: float
    ) -> None:
        self.problems: list[str] = []
        self._store = store
        self._dispatcher = dispatcher
        self._host_incidents = host_incidents
        self._started_at = started_at
        self._written: tuple[object, ...] = ()

    def update(self, roots: Collection[Root], now: float, *, write: bool) -> None:
        """Work out the health. It is stored if `write` says so, or more than its times changed."""
        store, dispatcher = self._store, self._dispatcher
        destinations = store.destinations([each.name for each in dispatcher.settings.destinations])
        self._check_destinations(destinations, now)
        unwritable = self._check_state(now)
        incidents = self._host_incidents.open_incidents()
        problems = [problem for root in roots for problem in root.problems]
        problems += [each.message for each in incidents if each.rule == INTERNAL_ERROR]
        scans = [root.scanned_at for root in roots]
        health = Health(
            running=True,
            host=dispatcher.host,
            started_at=self._started_at,
            swept_at=None if None in scans else min(filter(None, scans), default=now),
            problems=problems + unwritable,
            destinations=destinations,
            incidents=incidents,
            absent=[root.watch.path for root in roots if root.absent],
        )
        failing = [each.name for each in destinations if each.failing_since is not None]
        self.problems = health.problems + [f"Messages to {name} fail." for name in failing]
        outline = (health.swept_at is None, health.problems, len(incidents), health.absent)
        if write or outline != self._written:
            self._written = outline
            dispatcher.changes.health = HealthReport(health, now + _STUCK_AFTER)

    def _check_destinations(self, destinations: list[DestinationHealth], now: float) -> None:
        """Report the destinations that keep failing, once they have been tried since the start."""
        incidents, tried = self._host_incidents, self._store.failed_since_start
        for each in destinations:
            key, subject = DELIVERY_KEY + each.name, f"{self._dispatcher.host} to {each.name}"
            if each.failing_since is None:
                incidents.report(key, subject, None, now)
            elif (failing := now - each.failing_since) >= FAILING_WARNING and each.name in tried:
                incidents.report(key, subject, _undelivered(each, failing), now)
        for name in incidents.open_under(DELIVERY_KEY) - {each.name for each in destinations}:
            incidents.drop(DELIVERY_KEY + name, "the destination has left the config", now)

    def _check_state(self, now: float) -> list[str]:
        """Report a state database that cannot be written, and return that as a problem."""
        path, cause = self._store.database.path, self._store.database.unwritable
        fault = Fault(
            rule=STATE,
            severity=Severity.WARNING,
            message=f"Cannot write {path}: {cause}. Watching and alerts go on from memory.",
            advice="Free some space there. Until then, a restart may repeat recent messages.",
        )
        self._host_incidents.report("state", self._dispatcher.host, fault if cause else None, now)
        return [fault.message] if cause else []


def _undelivered(health: DestinationHealth, seconds: float) -> Fault:
    return Fault(
        rule=DELIVERY,
        severity=Severity.CRITICAL if seconds >= FAILING_CRITICAL else Severity.WARNING,
        message=f"Messages to {health.name} have failed for {duration(seconds)}: {health.error}"
        f" ({health.waiting} waiting).",
        advice="They are kept and retried. `watcher test-notify` tries each destination.",
    )
