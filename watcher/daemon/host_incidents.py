"""Incidents that are about a root, a filesystem or the host, and so are one alert for many runs."""

from collections.abc import Collection
from functools import partial

from msgspec import structs

from watcher.daemon.dispatcher import Dispatcher
from watcher.engine.records import record
from watcher.model.incident import Fault, Severity
from watcher.model.status import IncidentRecord
from watcher.present import alert_text
from watcher.settings import Watch
from watcher.store.records import Acknowledgement, DaemonState, HostSubject

DELIVERY_KEY = "delivery "  # followed by a destination's name


class HostIncidents:
    def __init__(self, daemon_state: DaemonState, dispatcher: Dispatcher) -> None:
        self._state = daemon_state
        self._dispatcher = dispatcher
        self._changed = set(daemon_state.host_subjects)

    def open_under(self, prefix: str) -> set[str]:
        """Return what follows the prefix, in the keys that have an open incident."""
        keys = (key for key in self._state.host_subjects if key.startswith(prefix))
        return {key.removeprefix(prefix) for key in keys if self.is_open(key)}

    def is_open(self, key: str) -> bool:
        stored = self._state.host_subjects.get(key)
        return bool(stored and stored.ledger.open_entries())

    def report(
        self, key: str, path: str, fault: Fault | None, now: float, watches: Collection[str] = ()
    ) -> None:
        """Open, update or end an incident. If `watches` are given, only their destinations hear."""
        if fault and key not in self._state.host_subjects:
            self._state.host_subjects[key] = HostSubject(path, now)
        stored = self._state.host_subjects.get(key)
        if stored and stored.ledger.report(key, fault, now):
            self._changed.add(key)
        if stored and fault:
            stored.watches = sorted(watches)

    def drop(self, key: str, why: str, now: float) -> None:
        if stored := self._state.host_subjects.get(key):
            for entry in stored.ledger.open_entries():
                stored.ledger.drop(entry, why, 0, now)
                self._changed.add(key)

    def acknowledge(self, request: Acknowledgement) -> None:
        if stored := self._state.host_subjects.get(request.run):
            stored.ledger.acknowledge(request.incident, request.at, dismiss=request.dismiss)
            self._changed.add(request.run)

    def notify(
        self,
        rule: str,
        headline: str,
        summary: str,
        now: float,
        path: str | None = None,
        watch: Watch | None = None,
    ) -> None:
        """Send one message, with no incident, about a path or else about watcher itself."""
        dispatcher = self._dispatcher
        path = path or dispatcher.host
        wanting = dispatcher.audience(watch, [path], now).wanting(rule, Severity.WARNING)
        subject = alert_text.Subject(path, path, dispatcher.host)
        message = alert_text.notice_message(subject, rule, headline, summary, now)
        dispatcher.send([each.name for each in wanting], message)

    def open_incidents(self) -> list[IncidentRecord]:
        subjects = self._state.host_subjects.values()
        return [
            record(each.path, entry) for each in subjects for entry in each.ledger.open_entries()
        ]

    def shift(self, seconds: float) -> None:
        for stored in self._state.host_subjects.values():
            stored.ledger.shift(seconds)

    def publish(self, watches: dict[str, Watch], now: float) -> None:
        dispatcher = self._dispatcher
        for key, stored in list(self._state.host_subjects.items()):
            subject = alert_text.Subject(stored.path, stored.path, dispatcher.host)
            word = partial(alert_text.incident_message, subject=subject, now=now)
            audience = dispatcher.audience(_union(stored.watches, watches), [stored.path], now)
            others = [each for each in audience.recipients if DELIVERY_KEY + each.name != key]
            if key in self._changed:
                dispatcher.record_incidents(
                    f"{key}\0{stored.since}", stored.ledger, now, partial(record, stored.path)
                )
            told = dispatcher.announce(
                stored.ledger, structs.replace(audience, recipients=others), now, word
            )
            if told or key in self._changed:
                dispatcher.keep_firing(key, stored.ledger.open_entries(), word)
                dispatcher.changes.daemon_state = self._state
            if not stored.ledger.open_entries():
                del self._state.host_subjects[key]
        self._changed.clear()


def _union(paths: list[str], watches: dict[str, Watch]) -> Watch | None:
    chosen = [watches[path].notify if path in watches else None for path in paths]
    if not chosen or None in chosen:
        return None
    return Watch(path="", notify=tuple(name for names in chosen for name in names or ()))
