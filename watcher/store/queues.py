"""What waits in the state: messages, actions, acknowledgements and silences."""

import itertools
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

from watcher.model.action import Action
from watcher.model.codec import pack
from watcher.model.message import Message
from watcher.model.status import DestinationHealth, Silence
from watcher.model.text import printable
from watcher.store.database import Database, Rows, Statement, put
from watcher.store.records import Acknowledgement, Changes, decode


class Queues:
    """The store's `Outbox` and `ActionQueue`.

    No run's files could rebuild these, so the daemon keeps a backup in memory against damage.
    """

    def __init__(self, database: Database, *, is_daemon: bool) -> None:
        self.database = database
        self.failed_since_start: set[str] = set()  # destinations
        self._backup = backup = database.backup
        for table in ("outbox", "actions") if is_daemon else ():
            backup[table] |= {row[0]: row for row in database.query(f"SELECT * FROM {table}")}
        # SQLite's own ids would start again in a new file, where a thread still holds old ones.
        self._ids = itertools.count(max([0, *backup["outbox"], *backup["actions"]]) + 1)

    def _enqueue(self, changes: Changes) -> list[Statement]:
        return [
            *(self._add("outbox", to, time.time(), pack(each)) for to, each in changes.messages),
            *(self._add("actions", False, pack(each)) for each in changes.actions),
            *self._remove("actions", changes.actions_done),
            *self._remove("acknowledgements", changes.acknowledgements_done),
        ]

    def _add(self, table: str, *values: object) -> Statement:
        id_ = next(self._ids)
        self._backup[table][id_] = (id_, *values)
        return put(table, id_, *values)

    def _remove(self, table: str, ids: Sequence[int]) -> list[Statement]:
        for id_ in ids:
            self._backup[table].pop(id_, None)
        return [(f"DELETE FROM {table} WHERE id = ?", [id_]) for id_ in ids]

    def _decoded(self, table: str, rows: Rows, kind: object, loss: str) -> Iterator[Any]:
        """Decode rows that begin with an id and a value. A damaged one is dropped and reported."""
        for id_, data, *rest in rows:
            if value := decode(data, kind):
                yield id_, value, *rest
            else:
                self.database.write(self._remove(table, [id_]))
                self.database.losses.append(loss)

    # Outbox

    def waiting(self, destination: str, limit: int) -> list[tuple[int, Message]]:
        oldest = "SELECT id, message FROM outbox WHERE destination = ? ORDER BY id LIMIT ?"
        rows = self.database.query(oldest, destination, limit)
        loss = f"A damaged message for {destination} was dropped."
        waiting = list(self._decoded("outbox", rows, Message, loss))
        return waiting if waiting or not rows else self.waiting(destination, limit)

    def mark_sent(self, destination: str, ids: Sequence[int], now: float) -> None:
        healthy = put("destinations", destination, now, None, None)
        self.database.write([*self._remove("outbox", ids), healthy])

    def mark_failed(self, destination: str, error: str, now: float) -> None:
        self.failed_since_start.add(destination)
        failing = """
            INSERT INTO destinations VALUES (?1, NULL, ?2, ?3) ON CONFLICT (name)
            DO UPDATE SET failing_since = coalesce(failing_since, ?2), error = ?3
        """
        self.database.write([(failing, [destination, now, printable(error)])])

    def mark_skipped(self, destination: str, error: str) -> None:
        noted = "UPDATE destinations SET error = ? WHERE name = ?"
        self.database.write([(noted, [printable(error), destination])])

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
        later = "SELECT id, action, started FROM actions WHERE id > ? ORDER BY id"
        loss = "A waiting action could not be decoded, so is dropped."
        rows = self._decoded("actions", self.database.query(later, after), Action, loss)
        return [(id_, action, bool(started)) for id_, action, started in rows]

    def mark_started(self, action_id: int) -> bool:
        if row := self._backup["actions"].get(action_id):
            self._backup["actions"][action_id] = (action_id, 1, row[2])
        self.database.write([("UPDATE actions SET started = 1 WHERE id = ?", [action_id])])
        return not self.database.unwritable

    # Acknowledgements

    def add_acknowledgement(self, request: Acknowledgement) -> None:
        values = [os.fsencode(request.run), request.incident, request.dismiss, request.at]
        self.database.write([put("acknowledgements", None, *values)])

    def acknowledgements(self) -> list[Acknowledgement]:
        """Return the acknowledgements that the daemon has not taken yet."""
        rows = self.database.query("SELECT * FROM acknowledgements ORDER BY id")
        return [
            Acknowledgement(id=id_, run=os.fsdecode(run), incident=entry, dismiss=bool(flag), at=at)
            for id_, run, entry, flag, at in rows
        ]

    # Silences

    def silences(self, now: float) -> list[Silence]:
        rows = self.database.query("SELECT * FROM silences WHERE until > ? ORDER BY id", now)
        self._backup["silences"] = {row[0]: row for row in rows}
        return [
            Silence(id=id_, run_glob=os.fsdecode(glob), rule=rule, until=until)
            for id_, glob, rule, until in rows
        ]

    def add_silence(self, run_glob: str, rule: str | None, until: float) -> Silence:
        insert = put("silences", None, os.fsencode(run_glob), rule, until)
        rows = self.database.write([insert, ("SELECT last_insert_rowid()", [])])
        return Silence(id=rows[0][0], run_glob=run_glob, rule=rule, until=until)

    def end_silence(self, silence_id: int) -> None:
        self.database.write(self._remove("silences", [silence_id]))
