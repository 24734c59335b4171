"""Typed access to the state: the daemon's memory, and the view that others read."""

import contextlib
import os
import threading
import time
from collections.abc import Collection, Iterator
from typing import Literal, Self, TypeVar

from msgspec import structs

from watcher.model.codec import pack, unpack
from watcher.model.snapshot import Snapshot
from watcher.model.status import Health, IncidentRecord, RunDetail, RunStatus
from watcher.model.text import printable
from watcher.present.views import View
from watcher.store import lock, rebuild
from watcher.store.database import Database, Rows, Statement, put
from watcher.store.errors import FolderError, StateError
from watcher.store.queues import Queues
from watcher.store.records import (
    Changes,
    DaemonState,
    HealthReport,
    PendingNotice,
    RunRecord,
    decode,
)

T = TypeVar("T")

_STUCK = "the daemon is stuck, or cannot write its state, so this may be out of date"
INCIDENTS_KEPT = 10_000
ORPHANED_MAIL_KEPT = 30 * 86400.0  # for a destination that has left the config


class Store(Queues):
    """Reads and writes a state folder. Only the daemon locks it, and a reader changes nothing."""

    def __init__(
        self, state_dir: str, role: Literal["daemon", "writer", "reader"] = "daemon"
    ) -> None:
        self._state_dir = state_dir = os.fspath(state_dir)
        self._unsaved: dict[str, tuple[bytes, Snapshot]] = {}  # newer than what is on disk
        self._renewing = threading.Lock()
        self._lock = lock.acquire(state_dir) if role == "daemon" else None
        if role == "writer":
            with contextlib.suppress(OSError):  # opening the database says what is wrong
                os.makedirs(state_dir, mode=0o700, exist_ok=True)
        try:
            database = Database(
                state_dir,
                resilient=role == "daemon",
                create=role != "reader",
                is_ours=self._holds_lock,
                may_migrate=lambda: role == "daemon" or not lock.is_held(state_dir),
            )
        except StateError:
            self._unlock()
            raise
        super().__init__(database, is_daemon=role == "daemon")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.database.close()
        self._unlock()

    def guard(self) -> None:
        """Put back a lock or a database that was deleted. Raises if another daemon was quicker."""
        with contextlib.suppress(FolderError):  # the database then reports that it cannot write
            self._renew_lock()
        self.database.check_file()

    def _renew_lock(self) -> None:
        with self._renewing:
            if self._lock is not None and not lock.is_in_place(self._lock, self._state_dir):
                descriptor = lock.acquire(self._state_dir)
                self._unlock()
                self._lock = descriptor

    def _holds_lock(self) -> bool:
        try:
            self._renew_lock()
        except StateError:
            return False
        return self._lock is not None

    def _unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    # The daemon's memory

    def record(self, path: str) -> RunRecord | None:
        rows = self.database.query("SELECT record FROM runs WHERE path = ?", os.fsencode(path))
        record = next(iter(_readable(rows, RunRecord)), None)
        if record:
            record.run.seen = self.snapshot(path) or record.run.high_water.as_snapshot()
        return record

    def snapshot(self, path: str) -> Snapshot | None:
        """Return the run's latest snapshot. It is only a cache, so it may be gone."""
        query = "SELECT snapshot FROM snapshots WHERE path = ?"
        return next(iter(_readable(self.database.query(query, os.fsencode(path)), Snapshot)), None)

    def records(self, *, unload: bool = False) -> list[RunRecord]:
        """Return every run's record. With `unload`, those that are over lack their histories.

        A record that cannot be decoded is reported, and rebuilt.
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
                records[path] = rebuild.run_record(path, history, statuses.get(path))
            more = f" and {len(lost) - 1} more" if lost[1:] else ""
            self.database.losses.append(
                f"The stored record of {printable(lost[0])}{more} could not be decoded. Watcher"
                " reads the files again, and repeats nothing that is in its incident history."
            )
        return [record for record in records.values() if record]

    def daemon_state(self) -> DaemonState:
        rows = self.database.query("SELECT value FROM meta WHERE key = 'daemon'")
        if state := decode(rows[0][0], DaemonState) if rows else DaemonState():
            return state
        self.database.losses.append("The stored record of the watched paths could not be decoded.")
        names = self.database.query("SELECT name FROM destinations")
        return rebuild.daemon_state(self._history(), [name for (name,) in names])

    def take_notices(self) -> list[PendingNotice]:
        """Remove and return what a migration has left for the daemon to say."""
        rows = self.database.query("SELECT value FROM meta WHERE key = 'notices'")
        if rows:
            self.database.write([("DELETE FROM meta WHERE key = 'notices'", [])])
        return [each for notices in _readable(rows, list[PendingNotice]) for each in notices]

    def drop_damaged_history(self) -> None:
        """Delete the incidents that do not decode, once `records` and `daemon_state` have run."""
        if keys := ["\0".join(parts) for parts, record in self._history() if record is None]:
            remove = "DELETE FROM incidents WHERE key = ?"
            self.database.write((remove, [os.fsencode(key)]) for key in keys)
            self.database.losses.append(f"{len(keys)} of the past incidents could not be decoded.")

    def _history(self) -> rebuild.PastIncidents:
        rows = self.database.query("SELECT key, record FROM incidents ORDER BY id")
        return [(os.fsdecode(key).split("\0"), decode(data, IncidentRecord)) for key, data in rows]

    def commit(self, changes: Changes) -> None:
        """Store the changes in one transaction, so that a crash loses or repeats no message."""
        self.database.write([*_statements(changes), *self._enqueue(changes)])
        saved = {*changes.forgotten, *(record.run.path for record in changes.runs)}
        shown = (record for record in changes.shown if record.run.path not in saved)
        self._unsaved |= {each.run.path: (each.packed(), each.run.seen) for each in shown}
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

    # Fleet

    def runs(self) -> list[RunStatus]:
        """Read a few at a time, which spares memory and lets the daemon commit in between."""
        query = "SELECT path, status FROM statuses WHERE path > ? ORDER BY path LIMIT 500"
        runs, after = [], b""
        while rows := self.database.query(query, after):
            runs += _readable([row[1:] for row in rows], RunStatus)
            after = rows[-1][0]
        return runs

    def detail(self, run: str) -> RunDetail | None:
        if newer := self._unsaved.get(run):
            unsaved = unpack(newer[0], RunRecord).run
            return View(structs.replace(unsaved, seen=newer[1])).detail()
        record = self.record(run)
        return View(record.run).detail() if record else None

    def incidents(self, limit: int) -> list[IncidentRecord]:
        rows = self.database.query("SELECT record FROM incidents ORDER BY id DESC LIMIT ?", limit)
        return _readable(rows, IncidentRecord)

    def health(self) -> Health:
        running = self._lock is not None or lock.is_held(self._state_dir)
        rows = self.database.query("SELECT value FROM meta WHERE key = 'health'")
        report = next(iter(_readable(rows, HealthReport)), None)
        if report is None:
            return Health(running=running)
        stuck = running and time.time() > report.stale_at
        return structs.replace(
            report.health,
            running=running,
            problems=[_STUCK] if stuck else report.health.problems,
            destinations=self.destinations([each.name for each in report.health.destinations]),
        )


def _readable(rows: Rows, kind: type[T]) -> list[T]:
    """Decode the rows, and skip the damaged ones, which the daemon reports and replaces."""
    return [value for (data,) in rows if (value := decode(data, kind)) is not None]


def _statements(changes: Changes) -> Iterator[Statement]:
    for path in changes.forgotten:
        for table in ("runs", "snapshots"):
            yield f"DELETE FROM {table} WHERE path = ?", [os.fsencode(path)]
    for record in changes.runs:
        yield put("runs", os.fsencode(record.run.path), record.packed())
        yield put("snapshots", os.fsencode(record.run.path), pack(record.run.seen))
    for path, status in changes.statuses.items():
        if status:
            yield put("statuses", os.fsencode(path), pack(status))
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
    for key, value in (("daemon", changes.daemon_state), ("health", changes.health)):
        if value is not None:
            yield put("meta", key, pack(value))
