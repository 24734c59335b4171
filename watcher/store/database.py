"""The SQLite file, and carrying on when its disk is full or it is damaged."""

import contextlib
import glob
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from watcher.store.errors import StateError
from watcher.store.migrations import migrate

FILE_NAME = "state.db"
VERSION = 4

# `statuses` and `snapshots` are a cache of the runs' files. No file could rebuild the rest.
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS snapshots (path BLOB PRIMARY KEY, snapshot BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS meta (key TEXT PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS statuses (path BLOB PRIMARY KEY, status BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS runs (path BLOB PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS incidents (
    id INTEGER PRIMARY KEY, key BLOB NOT NULL UNIQUE, record BLOB NOT NULL
);
CREATE TABLE IF NOT EXISTS outbox (
    id INTEGER PRIMARY KEY AUTOINCREMENT, destination TEXT NOT NULL, queued_at REAL NOT NULL,
    message BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS outbox_order ON outbox (destination, id);
CREATE TABLE IF NOT EXISTS destinations (
    name TEXT PRIMARY KEY, last_sent_at REAL, failing_since REAL, error TEXT
);
CREATE TABLE IF NOT EXISTS silences (
    id INTEGER PRIMARY KEY AUTOINCREMENT, run_glob BLOB NOT NULL, rule TEXT, until REAL NOT NULL
);
CREATE TABLE IF NOT EXISTS actions (
    id INTEGER PRIMARY KEY, started INTEGER NOT NULL, action BLOB NOT NULL
);
CREATE TABLE IF NOT EXISTS acknowledgements (
    id INTEGER PRIMARY KEY AUTOINCREMENT, run BLOB NOT NULL, incident INTEGER NOT NULL,
    dismiss INTEGER NOT NULL, at REAL NOT NULL
);
PRAGMA user_version = {VERSION};
"""
_WORTH_SALVAGING = ("outbox", "silences", "actions", "acknowledgements")
_DAMAGED_KEPT = 4
_BUSY_SECONDS = 5.0

Statement = tuple[str, Sequence[object]]
Rows = list[Any]


class Database:
    """Safe to call from any thread.

    The daemon's (`resilient`) never raises once it is open. It works from memory while the disk
    refuses writes, and replaces a damaged file. Anyone else gets a StateError instead.
    """

    def __init__(
        self,
        state_dir: str,
        *,
        resilient: bool,
        create: bool,
        is_ours: Callable[[], bool],
        may_migrate: Callable[[], bool],
    ) -> None:
        self.path = os.path.join(state_dir, FILE_NAME)
        self.unwritable: str | None = None  # why the state is in memory only
        self.losses: list[str] = []  # accounts of lost state, for the daemon to take and report
        # Rows by table and id, to be put back if the file is damaged.
        self.backup: dict[str, dict[int, Any]] = {table: {} for table in _WORTH_SALVAGING}
        self._resilient = resilient
        self._is_ours = is_ours
        self._lock = threading.RLock()
        size = _size(self.path)
        if not create and not size:
            self._connection = _connect(":memory:")
            return
        try:
            if size == 0:  # SQLite would take it for a new database
                raise sqlite3.DatabaseError("the file is empty")
            if create:
                _make_private(self.path)
            self._connection = _open(
                self.path, verify=resilient, create=create, may_migrate=may_migrate
            )
        except sqlite3.Error as error:
            if not resilient or (size is not None and not _is_damage(error)):
                raise StateError(f"cannot use {self.path}: {error}") from error
            self._connection, self.unwritable = _connect(":memory:"), str(error)
            if size is None:
                _remove(self.path)
            else:
                self._set_aside(error)

    def query(self, sql: str, *parameters: object) -> Rows:
        return self._attempt(lambda: self._connection.execute(sql, parameters).fetchall())

    def write(self, statements: Iterable[Statement]) -> Rows:
        """Run the statements in one transaction, and return the rows of the last."""
        batch = list(statements)

        def transaction() -> Rows:
            rows: Rows = []
            with self._connection:
                self._connection.execute("BEGIN IMMEDIATE")
                for sql, parameters in batch:
                    rows = self._connection.execute(sql, parameters).fetchall()
            return rows

        return self._attempt(transaction)

    def check_file(self) -> None:
        """Put back a deleted file, which the open connection can still read."""
        with self._lock:
            self.query("PRAGMA shrink_memory")  # cached pages would hide damage done during a write
            if not self.unwritable and _size(self.path) is None:
                self._move_to_memory(sqlite3.OperationalError("it was deleted"))
                self.return_to_disk()

    def return_to_disk(self) -> None:
        """Try again to store what is only in memory."""
        with self._lock:
            if not (self.unwritable and self._is_ours()):
                return
            staged = self.path + ".new"
            try:
                _remove(staged)
                _make_private(staged)
                with contextlib.closing(sqlite3.connect(staged)) as copy:
                    copy.execute("PRAGMA journal_mode = OFF")
                    self._connection.backup(copy)
                _remove(self.path + "-journal")
                os.replace(staged, self.path)
                connection = _connect(self.path)
            except (OSError, sqlite3.Error):
                _remove(staged)
                return
            self._connection.close()
            self._connection, self.unwritable = connection, None

    def close(self) -> None:
        with self._lock:
            self.return_to_disk()
            self._connection.close()
            self._connection = _connect(":memory:")  # for a thread that outlives the daemon

    def _attempt(self, work: Callable[[], Rows]) -> Rows:
        with self._lock:
            while True:
                try:
                    return work()
                except sqlite3.Error as error:
                    if not self._resilient or self.unwritable:
                        raise StateError(f"cannot use {self.path}: {error}") from error
                    self._move_to_memory(error)

    def _move_to_memory(self, error: sqlite3.Error) -> None:
        """Go on with a copy in memory, unless another program only has the file locked."""
        memory, damage = _connect(":memory:"), error if _is_damage(error) else None
        try:
            if not damage:
                self._connection.execute("SELECT count(*) FROM meta").fetchall()
                self._connection.backup(memory)
                _upgrade(memory)
        except sqlite3.Error as cause:
            memory.close()
            if getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                return
            memory, damage = _connect(":memory:"), cause
        self._connection.close()
        self._connection, self.unwritable = memory, str(error)
        if damage:
            self._set_aside(damage)

    def _set_aside(self, cause: sqlite3.Error) -> None:
        for stale in sorted(glob.glob(f"{glob.escape(self.path)}.damaged-*"))[:-_DAMAGED_KEPT]:
            _remove(stale)
        aside = f"{self.path}.damaged-{time.strftime('%Y%m%d-%H%M%S')}"
        for suffix in ("", "-journal"):
            with contextlib.suppress(OSError):
                os.replace(self.path + suffix, aside + suffix)
        for table in _WORTH_SALVAGING if os.path.exists(aside) else ():
            with (
                contextlib.suppress(sqlite3.Error),
                contextlib.closing(sqlite3.connect(aside)) as old,
            ):
                for row in old.execute(f"SELECT * FROM {table}"):
                    self._connection.execute(*put(table, *row))
        for table, rows in self.backup.items():
            for row in rows.copy().values():
                self._connection.execute(*put(table, *row))
        self.losses.append(f"The state database was damaged ({cause}) and is set aside as {aside}.")
        self.return_to_disk()


def put(table: str, *row: object) -> Statement:
    """Return a statement that adds or replaces the row. SQLite chooses an id that is `None`."""
    return f"REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})", row


def _connect(path: str) -> sqlite3.Connection:
    """Open a database that is new or of today's format."""
    return _open(path, verify=False, create=True, may_migrate=lambda: True)


def _open(
    path: str, *, verify: bool, create: bool, may_migrate: Callable[[], bool]
) -> sqlite3.Connection:
    """Open a database of any released format. Without `create`, a copy in memory is migrated."""
    connection = _sqlite(path)
    try:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise StateError(
                f"{path} has format {version}, from a newer watcher; this one reads format"
                f" {VERSION}. Upgrade watcher, or set another `state_dir`"
            )
        if verify and connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise sqlite3.DatabaseError("it failed its integrity check")
        if version < VERSION:
            if not create:
                connection = _copy_in_memory(connection)
            elif version and not may_migrate():
                raise StateError(f"{path} is in use by an older watcher; restart the daemon")
            _upgrade(connection)
    except (sqlite3.Error, StateError):
        connection.close()
        raise
    return connection


def _sqlite(path: str) -> sqlite3.Connection:
    # The rollback journal, not WAL: home folders on clusters are network filesystems.
    return sqlite3.connect(
        path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
    )


def _copy_in_memory(connection: sqlite3.Connection) -> sqlite3.Connection:
    with contextlib.closing(connection):
        connection.backup(copy := _sqlite(":memory:"))
    return copy


def _upgrade(connection: sqlite3.Connection) -> None:
    """Make the tables that are missing and migrate older values, all or nothing."""
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        for statement in _SCHEMA.split(";"):
            connection.execute(statement)
        if 0 < version < VERSION:
            migrate(connection, version)


def _make_private(path: str) -> None:
    """Make the file if there is none, and let only its owner read it. It quotes private logs."""
    with contextlib.suppress(OSError):  # opening the database says what is wrong
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    with contextlib.suppress(OSError):
        os.chmod(path, 0o600)


def _is_damage(error: sqlite3.Error) -> bool:
    """Trouble with the disk is operational; so, oddly, is a table that has gone."""
    code = getattr(error, "sqlite_errorcode", None)
    return not isinstance(error, sqlite3.OperationalError) or code == sqlite3.SQLITE_ERROR


def _size(path: str) -> int | None:
    """Return the file's size: `None` if it does not exist, and -1 if that cannot be told."""
    try:
        return os.stat(path).st_size
    except OSError as error:
        return None if isinstance(error, FileNotFoundError) else -1


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(path)
