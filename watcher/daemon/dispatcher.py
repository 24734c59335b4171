"""Gathers what is to be stored and sent, and commits it as one."""

import socket
from collections.abc import Callable, Sequence

import structlog
from msgspec import structs

from watcher.engine.ledger import Entry, Ledger
from watcher.engine.records import run_record
from watcher.engine.routing import LOG, Audience, Notice, Recipient, muted_rules, route
from watcher.engine.run import Run
from watcher.model.incident import Severity
from watcher.model.message import DestinationKind, Kind, Message
from watcher.model.status import IncidentRecord, Silence
from watcher.settings import Settings, Watch
from watcher.store.records import Changes
from watcher.store.store import Store

log = structlog.get_logger()


class Dispatcher:
    def __init__(
        self, store: Store, settings: Settings, show: Callable[[Message], None] | None
    ) -> None:
        self.host = socket.gethostname()
        self.settings = settings
        self.changes = Changes()
        self._store = store
        self._show = show
        self._silences: list[Silence] | None = None
        self._shown: list[Message] = []
        self._firing: dict[str, list[tuple[str, Message]]] = {}  # by subject; senders read it

    def audience(self, watch: Watch | None, names: Sequence[str], now: float) -> Audience:
        if self._silences is None:
            self._silences = self._store.silences(now)
        chosen = watch.notify if watch else None
        recipients = [
            Recipient(each.name, each.min_severity, each.kind)
            for each in self.settings.destinations
            if chosen is None or each.name in chosen
        ]
        muted = muted_rules(self._silences, *names)
        return Audience([LOG, *recipients], muted, self.settings.remind_after)

    def announce(
        self, ledger: Ledger, audience: Audience, now: float, word: Callable[[Notice], Message]
    ) -> bool:
        """Send the notices that are due in a ledger, and return whether there were any."""
        notices = route(ledger, audience, now)
        for notice in notices:
            self.send(notice.recipients, word(notice))
        return bool(notices)

    def send(self, recipients: Sequence[str], message: Message) -> None:
        self.changes.messages += [(name, message) for name in recipients if name != LOG.name]
        if LOG.name in recipients:
            self._shown.append(message)

    def record_incidents(
        self, subject: str, ledger: Ledger, now: float, record: Callable[[Entry], IncidentRecord]
    ) -> None:
        """Put the incidents that may have changed into the history."""
        for entry in ledger.entries:
            if not entry.done or entry.ended_at == now:
                self.changes.incidents[_history_key(subject, entry)] = record(entry)

    def record_run_incidents(self, run: Run, entries: Sequence[Entry]) -> None:
        """Put these incidents of a run into the history, as they stand now."""
        for entry in entries:
            self.changes.incidents[_history_key(run.path, entry)] = run_record(run, entry)

    def remove_open_incidents(self, subject: str, ledger: Ledger) -> None:
        for entry in ledger.open_entries():
            self.changes.incidents[_history_key(subject, entry)] = None

    def keep_firing(
        self, subject: str, entries: Sequence[Entry], word: Callable[[Notice], Message]
    ) -> None:
        """Set what Alertmanager must go on hearing about this subject."""
        firing = [
            (each.name, structs.replace(message, rule=told[0], severity=told[1]))
            for each in self.settings.destinations
            for entry in entries
            if each.kind is DestinationKind.ALERTMANAGER and (told := entry.told.get(each.name))
            for message in [word(Notice(Kind.OPENED, entry, []))]
        ]
        if firing:
            self._firing[subject] = firing
        else:
            self.stop_firing(subject)

    def stop_firing(self, subject: str) -> None:
        self._firing.pop(subject, None)

    def firing(self, destination: str) -> list[Message]:
        lists = self._firing.copy().values()
        return [message for each in lists for name, message in each if name == destination]

    def commit(self) -> bool:
        """Store the gathered changes, and return whether they hold new messages."""
        changes, self.changes, self._silences = self.changes, Changes(), None
        if any(structs.astuple(changes)):
            self._store.commit(changes)
        shown, self._shown = self._shown, []
        for message in shown:
            self._log(message)
        return bool(changes.messages)

    def _log(self, message: Message) -> None:
        good = message.kind is Kind.RESOLVED or message.severity is Severity.INFO
        (log.info if good else log.warning)(
            message.title,
            kind=message.kind.value,
            run=message.run,
            rule=message.rule,
            severity=message.severity.value,
            message=message.summary,
        )
        if self._show:
            self._show(message)


def _history_key(subject: str, entry: Entry) -> str:
    return f"{subject}\0{entry.id}\0{entry.key}"
