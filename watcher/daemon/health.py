"""The daemon's own health, for `status`, the page, the heartbeat and systemd."""

import time
from collections.abc import Collection

from watcher.daemon.dispatcher import Dispatcher
from watcher.daemon.host import Host
from watcher.daemon.host_incidents import HostIncidents
from watcher.daemon.roots import Root
from watcher.model.status import Health
from watcher.store.records import HealthReport
from watcher.store.store import Store

WRITTEN_EVERY = 10.0
_STUCK_AFTER = 120.0


class HealthCheck:
    def __init__(
        self, store: Store, dispatcher: Dispatcher, host: Host, host_incidents: HostIncidents
    ) -> None:
        self.problems: list[str] = []
        self._store = store
        self._dispatcher = dispatcher
        self._host = host
        self._host_incidents = host_incidents
        self._started_at = time.time()
        self._written: tuple[object, ...] = ()

    def update(self, roots: Collection[Root], now: float, *, write: bool) -> None:
        """It is written at once if it has changed in more than its times."""
        store, dispatcher = self._store, self._dispatcher
        destinations = store.destinations([each.name for each in dispatcher.settings.destinations])
        by_name = {each.name: each for each in destinations}
        self._host.check_destinations(by_name, store.failed_since_start, now)
        unwritable = self._host.check_state(store.database.path, store.database.unwritable, now)
        incidents = self._host_incidents.open_incidents()
        problems = [problem for root in roots for problem in root.problems]
        problems += [each.message for each in incidents if each.rule == "internal_error"]
        sweeps = [root.swept_at for root in roots]
        health = Health(
            running=True,
            host=dispatcher.host,
            started_at=self._started_at,
            swept_at=None if None in sweeps else min(filter(None, sweeps), default=now),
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
