"""Typed access to the state: the daemon's memory, the outbox, and the view that others read."""

import contextlib
import itertools
import os
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, Self, TypeVar

from msgspec import structs

from watcher.engine.views import View
from watcher.model.action import Action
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
from watcher.store import lock, recovery
from watcher.store.database import Database, Rows, Statement
from watcher.store.errors import StateError
from watcher.store.records import Acknowledgement, Changes, DaemonState, HealthReport, RunRecord

T = TypeVar("T")

_STUCK = "the daemon is stuck, or cannot write its state, so this may be out of date"
INCIDENTS_KEPT = 10_000
ORPHANED_MAIL_KEPT = 30 * 86400.0  # for a destination that has left the config


class Store:
    """An `Outbox`, an `ActionQueue` and a `Fleet`.

    Only the daemon locks the folder; a reader creates and migrates nothing.
    """

    def __init__(
        self, state_dir: str, role: Literal["daemon", "writer", "reader"] = "daemon"
    ) -> None:
        self._state_dir = state_dir = os.fspath(state_dir)
        self._unsaved: dict[str, bytes] = {}  # records that are newer than those on disk
        self.failed_since_start: set[str] = set()  # destinations
        self._action_ids: Iterator[int] | None = None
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

    def record(self, path: str) -> RunRecord | None:
        rows = self.database.query("SELECT record FROM runs WHERE path = ?", os.fsencode(path))
        return next(iter(_readable(rows, RunRecord)), None)

    def records(self, *, unload: bool = False) -> list[RunRecord]:
        """With `unload`, runs that are over come without their histories.

        A record that cannot be decoded is reported, and has a stand-in.
        """
        records: dict[str, RunRecord | None] = {}
        for (stored_path,) in self.database.query("SELECT path FROM runs"):
            record = self.record(path := os.fsdecode(stored_path))
            records[path] = record
            if unload and record and not record.run.active:
                record.unload()
        if lost := [path for path, record in records.items() if record is None]:
            history, statuses = self._history(), {each.run: each for each in self.runs()}
            for path in lost:
                records[path] = recovery.run_record(path, history, statuses.get(path))
            more = f" and {len(lost) - 1} more" if lost[1:] else ""
            self.database.losses.append(
                f"The stored record of {printable(lost[0])}{more} could not be decoded. Watcher"
                " reads the files again, and repeats nothing that is in its incident history."
            )
        return [record for record in records.values() if record]

    def daemon_state(self) -> DaemonState:
        rows = self.database.query("SELECT value FROM meta WHERE key = 'memo'")
        if state := _decode(rows[0][0], DaemonState) if rows else DaemonState():
            return state
        self.database.losses.append("The stored record of the watched paths could not be decoded.")
        names = self.database.query("SELECT name FROM destinations")
        return recovery.daemon_state(self._history(), [name for (name,) in names])

    def drop_damaged_history(self) -> None:
        """Call after `records` and `daemon_state`, to which even a key is of use."""
        if keys := ["\0".join(parts) for parts, record in self._history() if record is None]:
            remove = "DELETE FROM incidents WHERE key = ?"
            self.database.write((remove, [os.fsencode(key)]) for key in keys)
            self.database.losses.append(f"{len(keys)} of the past incidents could not be decoded.")

    def _history(self) -> recovery.History:
        rows = self.database.query("SELECT key, record FROM incidents ORDER BY id")
        return [(os.fsdecode(key).split("\0"), _decode(data, IncidentRecord)) for key, data in rows]

    def commit(self, changes: Changes) -> None:
        """Incidents, messages and actions go in together, so a crash loses or repeats none."""
        if changes.actions and not self._action_ids:  # SQLite's own would restart in a new file
            ((last,),) = self.database.query("SELECT coalesce(max(id), 0) FROM actions")
            self._action_ids = itertools.count(max(last + 1, time.time_ns() // 1000))
        self.database.write(_statements(changes, self._action_ids or iter(())))
        saved = {*changes.forgotten, *(record.run.path for record in changes.runs)}
        self._unsaved |= {r.run.path: pack(r) for r in changes.shown if r.run.path not in saved}
        for path in saved:
            self._unsaved.pop(path, None)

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
        self.failed_since_start.add(destination)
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

    # ActionQueue

    def actions(self, after: int) -> list[tuple[int, Action, bool]]:
        actions = []
        rows = self.database.query("SELECT * FROM actions WHERE id > ? ORDER BY id", after)
        for id_, started, data in rows:
            if action := _decode(data, Action):
                actions.append((id_, action, bool(started)))
            else:
                self.database.write([("DELETE FROM actions WHERE id = ?", [id_])])
                self.database.losses.append("A waiting action could not be decoded, so is dropped.")
        return actions

    def mark_started(self, action_id: int) -> bool:
        self.database.write([("UPDATE actions SET started = 1 WHERE id = ?", [action_id])])
        return not self.database.unwritable

    # Acknowledgements

    def add_acknowledgement(self, request: Acknowledgement) -> None:
        values = [os.fsencode(request.run), request.incident, request.dismiss, request.at]
        self.database.write([("INSERT INTO acknowledgements VALUES (NULL, ?, ?, ?, ?)", values)])

    def acknowledgements(self) -> list[Acknowledgement]:
        """Those that the daemon has not taken yet."""
        rows = self.database.query("SELECT * FROM acknowledgements ORDER BY id")
        return [
            Acknowledgement(id=id_, run=os.fsdecode(run), incident=entry, dismiss=bool(flag), at=at)
            for id_, run, entry, flag, at in rows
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
        newer = self._unsaved.get(run)
        record = unpack(newer, RunRecord) if newer else self.record(run)
        return View(record.run).detail() if record else None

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


def _decode(data: bytes, kind: Any) -> Any:
    try:
        return unpack(data, kind)
    except (ValueError, TypeError, AttributeError):  # the last two: it is not even bytes
        return None


def _readable(rows: Rows, kind: type[T]) -> list[T]:
    """For those who only look. The daemon reports and replaces what cannot be decoded."""
    return [value for (data,) in rows if (value := _decode(data, kind)) is not None]


def _statements(changes: Changes, action_ids: Iterator[int]) -> Iterator[Statement]:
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
        if incident:
            yield upsert, [os.fsencode(key), pack(incident)]
        else:
            yield "DELETE FROM incidents WHERE key = ?", [os.fsencode(key)]
    for destination, message in changes.messages:
        yield "INSERT INTO outbox VALUES (NULL, ?, ?, ?)", [destination, time.time(), pack(message)]
    for action in changes.actions:
        yield "INSERT INTO actions VALUES (?, 0, ?)", [next(action_ids), pack(action)]
    for id_ in changes.actions_done:
        yield "DELETE FROM actions WHERE id = ?", [id_]
    for id_ in changes.acknowledgements_done:
        yield "DELETE FROM acknowledgements WHERE id = ?", [id_]
    for key, value in (("memo", changes.daemon_state), ("health", changes.health)):
        if value is not None:
            yield "REPLACE INTO meta VALUES (?, ?)", [key, pack(value)]
