"""Reads one run from either of MLflow's local stores. Reads raise BadFile or OSError."""

import heapq
import math
import os
import re
import sqlite3
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import lru_cache
from operator import attrgetter
from typing import Any
from urllib.parse import quote
from zlib import crc32

from msgspec import Struct

from watcher.files.content import bytes_or_empty, decode, read_bytes, status_of
from watcher.files.errors import BadFile
from watcher.files.run_files import Stamp, stamp_of

RUN_ID = "[0-9a-f]{32}"
DELETED = "DELETED"  # in place of a status
_STATUSES = {"3": "FINISHED", "4": "FAILED", "5": "KILLED"}
_SYSTEM = "system"  # such metrics count samples as their step, and go on while a job hangs
_BLOCK_BYTES = 16384
_PAGE_ROWS = 500  # few enough to fit between two of the script's writes
_ATTEMPTS, _PAUSE_SECONDS = 200, 0.005
_ABANDONED_SECONDS = 10.0  # no commit takes this long, so its writer has died


class Point(Struct, gc=False):
    time: int  # in milliseconds
    step: int
    key: str
    value: float
    source: str  # a metric's file, or the one table
    end: int  # the position in the source after this point


class FolderRun:
    """A run of the file store, where a line of a metric's file is a time, a value and a step."""

    def __init__(self, meta: str) -> None:
        self._meta, self._folder = meta, os.path.dirname(meta)

    def close(self) -> None:
        """Do nothing, since no file stays open."""

    def stamp(self) -> Stamp | None:
        if not (meta := stamp_of(self._meta)):
            return None
        modified, sizes, changed = zip(meta, *self._metrics().values(), strict=True)
        return max(modified), sum(sizes), max(changed)

    def status(self) -> str:
        meta = dict(re.findall(r"(?m)^(\w+): (\w+)", decode(read_bytes(self._meta, count=65536))))
        is_deleted = meta.get("lifecycle_stage") == "deleted"
        return DELETED if is_deleted else _STATUSES.get(meta.get("status", ""), "RUNNING")

    def params(self, keys: Sequence[str]) -> dict[str, str]:
        found = {key: bytes_or_empty(f"{self._folder}/params/{key}", count=4096) for key in keys}
        return {key: decode(value).strip() for key, value in found.items() if value}

    def ends(self) -> dict[str, int]:
        return {key: stamp[1] for key, stamp in self._metrics().items()}

    def points(self, after: Mapping[str, int], until: Mapping[str, int]) -> Iterator[Point]:
        each = (self._lines(key, after.get(key, 0), until[key]) for key in sorted(until))
        return heapq.merge(*each, key=attrgetter("time", "step"))

    def _metrics(self) -> dict[str, Stamp]:
        top, found = f"{self._folder}/metrics/", {}
        for folder, below, names in os.walk(top):
            if folder == top and _SYSTEM in below:
                below.remove(_SYSTEM)
            for path in (os.path.join(folder, name) for name in names if name[0] != "."):
                if stamp := stamp_of(path):
                    found[path[len(top) :]] = stamp
        return found

    def _lines(self, key: str, at: int, end: int) -> Iterator[Point]:
        while at < end:
            block = read_bytes(f"{self._folder}/metrics/{key}", at, min(_BLOCK_BYTES, end - at))
            *lines, rest = block.split(b"\n")
            for line in lines:
                at += len(line) + 1
                with suppress(ValueError):
                    when, value, step = (*line.split(), b"0")[:3]
                    yield Point(int(when), int(step), key, float(value), key, at)
            if not lines:
                if len(rest) < _BLOCK_BYTES:  # half of a line waits for the rest
                    return
                at += len(rest)


class MlflowDatabase:
    """Queries the SQLite file without a lock, since even a reader's lock holds up a write.

    An answer counts only if the file's change counter is the same after it as before.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._connection: sqlite3.Connection | None = None

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def version(self) -> tuple[bytes, Stamp | None]:
        """Return what differs after every commit."""
        header = read_bytes(self.path, count=28)
        return header, stamp_of(f"{self.path}-wal") if _has_wal(header) else None

    def query(self, sql: str, *values: object) -> list[Any]:
        reason = "it is written too often to be read"
        for _ in range(_ATTEMPTS):
            header = read_bytes(self.path, count=28)
            if not header:  # SQLite would delete the journal of the script that is creating it
                return []
            try:
                self._connection = self._connection or self._connect(header)
                rows = self._connection.execute(sql, values).fetchall()
                if _has_wal(header) or read_bytes(self.path, count=28) == header:
                    return rows
            except sqlite3.Error as error:
                reason = str(error)
                in_commit = error.sqlite_errorname == "SQLITE_READONLY_ROLLBACK"
                if not in_commit and read_bytes(self.path, count=28) == header:
                    break
            time.sleep(_PAUSE_SECONDS)
        raise BadFile(f"cannot be read as MLflow's database: {reason}")

    def _connect(self, header: bytes) -> sqlite3.Connection:
        journal = status_of(f"{self.path}-journal")
        if _has_wal(header):  # in that mode a reader holds up nobody
            mode = "mode=ro"
        elif journal and time.time() - journal.st_mtime > _ABANDONED_SECONDS:
            mode = "immutable=1"  # only a writer could roll it back
        else:
            mode = "mode=ro&nolock=1"
        return sqlite3.connect(f"file:{quote(os.fsencode(self.path))}?{mode}", uri=True)


class DatabaseRun:
    """A run of the SQLite store. A position is a row id, and those rise in the order of logging."""

    def __init__(self, path: str) -> None:
        self._path, self._id = path, path[-32:]
        self._database = MlflowDatabase(os.path.dirname(path))

    def close(self) -> None:
        self._database.close()

    def stamp(self) -> Stamp | None:
        try:
            return _stamp_at(self._path, self._database.version())
        except (BadFile, OSError):
            return stamp_of(self._database.path)  # so that reading it reports the cause

    def status(self) -> str:
        found = self._query("SELECT status FROM runs WHERE run_uuid = ?")
        return str(found[0][0]) if found else DELETED

    def params(self, keys: Sequence[str]) -> dict[str, str]:
        marks = ",".join("?" * len(keys))
        sql = f"SELECT key, value FROM params WHERE run_uuid = ? AND key IN ({marks})"
        return dict(self._query(sql, *keys))

    def ends(self) -> dict[str, int]:
        return {"": self.last_point()[0]}

    def last_point(self) -> tuple[int, int]:
        """Return the row id and the time of the run's last point."""
        found = self._query(f"SELECT rowid, timestamp {_POINTS} ORDER BY rowid DESC LIMIT 1")
        return found[0] if found else (0, 0)

    def points(self, after: Mapping[str, int], until: Mapping[str, int]) -> Iterator[Point]:
        at, end = after.get("", 0), until.get("", 0)
        sql = (
            f"SELECT rowid, timestamp, step, key, value, is_nan {_POINTS}"
            f" AND rowid > ? AND rowid <= ? ORDER BY rowid LIMIT {_PAGE_ROWS}"
        )
        while at < end and (page := self._query(sql, at, end)):
            at = page[-1][0]
            for row_id, when, step, key, value, is_nan in page:
                # The store holds NaN as 0.0 with a flag, and infinity as the largest double.
                value = value * math.inf if abs(value) == sys.float_info.max else value
                yield Point(when, step, key, math.nan if is_nan else value, "", row_id)

    def _query(self, sql: str, *values: object) -> list[Any]:
        return self._database.query(sql, self._id, *values)


_POINTS = f"FROM metrics WHERE run_uuid = ? AND key NOT LIKE '{_SYSTEM}/%'"


def run_at(path: str) -> FolderRun | DatabaseRun:
    return FolderRun(path) if path.endswith(".yaml") else DatabaseRun(path)


def runs_in(path: str) -> list[str]:
    """Return the path of each run in a database that has metrics and is not deleted."""
    sql = (
        "SELECT rowid, name, run_uuid FROM runs WHERE rowid > ? AND lifecycle_stage = 'active'"
        " AND EXISTS (SELECT 1 FROM metrics WHERE metrics.run_uuid = runs.run_uuid)"
        f" ORDER BY rowid LIMIT {_PAGE_ROWS}"
    )
    runs: list[Any] = []
    with closing(MlflowDatabase(path)) as database:
        while page := database.query(sql, runs[-1][0] if runs else 0):
            runs += page
    names = (re.sub(r"[^\w.-]+", "_", f"{(name or 'run')[:100]}-{id_}") for _, name, id_ in runs)
    return [f"{path}/{name}" for name in names if re.search(f"{RUN_ID}$", name)]


@lru_cache(maxsize=16384)
def _stamp_at(path: str, version: object) -> Stamp:
    """Return a run's own stamp, so that another run's writes are no sign of its life."""
    with closing(DatabaseRun(path)) as run:
        row_id, when = run.last_point()
        return when * 1_000_000, row_id, crc32(run.status().encode())


def _has_wal(header: bytes) -> bool:
    return header[18:19] == b"\2"
