"""Typed access to the state: the daemon's memory, the outbox, and the view that others read."""

import contextlib
import os
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, Self, TypeVar

from msgspec import structs

from watcher.engine.views import View
from watcher.model.codec import pack, unpack
from watcher.model.message import Message
from watcher.model.status import (
    DestinationHealth,
    Health,
    IncidentRecord,
    RunDetail,
    RunStatus,
    Silence,
)
from watcher.model.text import printable
from watcher.store import lock
from watcher.store.database import Database, Rows, Statement
from watcher.store.errors import StateError
from watcher.store.records import Changes, DaemonState, HealthReport, RunRecord

T = TypeVar("T")

_STUCK = "the daemon is stuck, or cannot write its state, so this may be out of date"
INCIDENTS_KEPT = 10_000
ORPHANED_MAIL_KEPT = 30 * 86400.0  # for a destination that has left the config


class Store:
    """An `Outbox` and a `Fleet`. Only the daemon locks the folder; a reader creates nothing."""

    def __init__(
        self, state_dir: str, role: Literal["daemon", "writer", "reader"] = "daemon"
    ) -> None:
        self._state_dir = state_dir = os.fspath(state_dir)
        self._lock = lock.acquire(state_dir) if role == "daemon" else None
        if role == "writer":
            with contextlib.suppress(OSError):  # opening the database says what is wrong
                os.makedirs(state_dir, mode=0o700, exist_ok=True)
        try:
            self.database = Database(state_dir, resilient=role == "daemon", create=role != "reader")
        except StateError:
            self._unlock()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.database.close()
        self._unlock()

    def _unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    # The daemon's memory

    def records(self) -> list[RunRecord]:
        return _readable(self.database.query("SELECT record FROM runs"), RunRecord)

    def daemon_state(self) -> DaemonState:
        return self._meta("memo", DaemonState) or DaemonState()

    def commit(self, changes: Changes) -> None:
        """Cursors, incidents and mail go in together, so a crash loses or repeats none of them."""
        self.database.write(_statements(changes))

    def tidy(self, destinations: Collection[str], now: float) -> None:
        marks = ", ".join("?" * len(destinations))
        newest = "(SELECT max(id) FROM incidents)"
        self.database.write(
            [
                (f"DELETE FROM incidents WHERE id <= {newest} - ?", [INCIDENTS_KEPT]),
                ("DELETE FROM silences WHERE until <= ?", [now]),
                (f"DELETE FROM destinations WHERE name NOT IN ({marks})", [*destinations]),
                (
                    f"DELETE FROM outbox WHERE queued_at < ? AND destination NOT IN ({marks})",
                    [now - ORPHANED_MAIL_KEPT, *destinations],
                ),
            ]
        )

    # Outbox

    def waiting(self, destination: str, limit: int) -> list[tuple[int, Message]]:
        rows = self.database.query(
            "SELECT id, message FROM outbox WHERE destination = ? ORDER BY id LIMIT ?",
            destination,
            limit,
        )
        waiting = []
        for id_, data in rows:
            try:
                waiting.append((id_, unpack(data, Message)))
            except ValueError:
                self.database.write([("DELETE FROM outbox WHERE id = ?", [id_])])
                self.database.losses.append(f"A damaged message for {destination} was dropped.")
        return waiting if waiting or not rows else self.waiting(destination, limit)

    def mark_sent(self, destination: str, ids: Sequence[int], now: float) -> None:
        remove = "DELETE FROM outbox WHERE id = ? AND destination = ?"
        healthy = "INSERT OR REPLACE INTO destinations VALUES (?, ?, NULL, NULL)"
        self.database.write(
            [*((remove, [id_, destination]) for id_ in ids), (healthy, [destination, now])]
        )

    def mark_failed(self, destination: str, error: str, now: float) -> None:
        failing = """
            INSERT INTO destinations VALUES (?1, NULL, ?2, ?3) ON CONFLICT (name)
            DO UPDATE SET failing_since = coalesce(failing_since, ?2), error = ?3
        """
        self.database.write([(failing, [destination, now, printable(error)])])

    def destinations(self, names: Sequence[str]) -> list[DestinationHealth]:
        query = self.database.query
        waiting = dict(query("SELECT destination, count(*) FROM outbox GROUP BY destination"))
        known = {name: rest for name, *rest in query("SELECT * FROM destinations")}
        return [
            DestinationHealth(
                name=name,
                waiting=waiting.get(name, 0),
                last_sent_at=sent_at,
                failing_since=failing_since,
                error=error,
            )
            for name in names
            for sent_at, failing_since, error in [known.get(name, [None] * 3)]
        ]

    # Silences

    def silences(self, now: float) -> list[Silence]:
        rows = self.database.query("SELECT * FROM silences WHERE until > ? ORDER BY id", now)
        return [
            Silence(id=id_, run_glob=os.fsdecode(glob), rule=rule, until=until)
            for id_, glob, rule, until in rows
        ]

    def add_silence(self, run_glob: str, rule: str | None, until: float) -> Silence:
        insert = "INSERT INTO silences VALUES (NULL, ?, ?, ?)"
        rows = self.database.write(
            [(insert, [os.fsencode(run_glob), rule, until]), ("SELECT last_insert_rowid()", [])]
        )
        return Silence(id=rows[0][0], run_glob=run_glob, rule=rule, until=until)

    def end_silence(self, silence_id: int) -> None:
        self.database.write([("DELETE FROM silences WHERE id = ?", [silence_id])])

    # Fleet

    def runs(self) -> list[RunStatus]:
        return _readable(self.database.query("SELECT status FROM statuses"), RunStatus)

    def detail(self, run: str) -> RunDetail | None:
        rows = self.database.query("SELECT record FROM runs WHERE path = ?", os.fsencode(run))
        return next((View(record.run).detail() for record in _readable(rows, RunRecord)), None)

    def incidents(self, limit: int) -> list[IncidentRecord]:
        rows = self.database.query("SELECT record FROM incidents ORDER BY id DESC LIMIT ?", limit)
        return _readable(rows, IncidentRecord)

    def health(self) -> Health:
        running = self._lock is not None or lock.is_held(self._state_dir)
        report = self._meta("health", HealthReport)
        if report is None:
            return Health(running=running)
        stuck = running and time.time() > report.stale_at
        return structs.replace(
            report.health,
            running=running,
            problems=[_STUCK] if stuck else report.health.problems,
            destinations=self.destinations([each.name for each in report.health.destinations]),
        )

    def _meta(self, key: str, kind: type[T]) -> T | None:
        rows = self.database.query("SELECT value FROM meta WHERE key = ?", key)
        return next(iter(_readable(rows, kind)), None)


def _readable(rows: Rows, kind: type[T]) -> list[T]:
    """A run whose record is damaged is simply met again, as if for the first time."""
    values = []
    for (data,) in rows:
        with contextlib.suppress(ValueError):
            values.append(unpack(data, kind))
    return values


def _statements(changes: Changes) -> Iterator[Statement]:
    for path in changes.forgotten:
        yield "DELETE FROM runs WHERE path = ?", [os.fsencode(path)]
    for record in changes.runs:
        yield "REPLACE INTO runs VALUES (?, ?)", [os.fsencode(record.run.path), pack(record)]
    for path, status in changes.statuses.items():
        if status:
            yield "REPLACE INTO statuses VALUES (?, ?)", [os.fsencode(path), pack(status)]
        else:
            yield "DELETE FROM statuses WHERE path = ?", [os.fsencode(path)]
    upsert = (
        "INSERT INTO incidents VALUES (NULL, ?1, ?2) ON CONFLICT (key) DO UPDATE SET record = ?2"
    )
    for key, incident in changes.incidents.items():
        yield upsert, [os.fsencode(key), pack(incident)]
    for destination, message in changes.messages:
        yield "INSERT INTO outbox VALUES (NULL, ?, ?, ?)", [destination, time.time(), pack(message)]
    for key, value in (("memo", changes.daemon_state), ("health", changes.health)):
        if value is not None:
            yield "REPLACE INTO meta VALUES (?, ?)", [key, pack(value)]
