"""Writes the local files of wandb and MLflow, with neither package."""

import json
import math
import sqlite3
import struct
import sys
import zlib
from contextlib import closing

from tests.support.events import varint
from tests.support.run_folders import T0, put

BLOCK = 32768
TRAINER_CONFIG = {"output_dir": "out", "logging_steps": 10, "max_steps": 300}


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def _items(values):
    return b"".join(
        field(1, field(2, key.encode()) + field(16, json.dumps(value).encode()))
        for key, value in values.items()
    )


def logged(step, values):
    return field(2, _items({"_step": step, "_timestamp": T0 + step} | values))


def config(values):
    return field(5, _items(values))


def sample(at):
    return field(7, field(2, b"\x08" + varint(T0 + at)))


def console(text):
    return field(13, field(3, text.encode()))


def exited(code):
    return field(18, b"\x08" + varint(code) if code else b"")


def framed(records):
    data = bytearray(b":W&B\xe1\xbe\0")
    for rest in records:
        is_first = True
        while rest:
            if (room := BLOCK - len(data) % BLOCK) < 7:
                data += bytes(room)
                continue
            piece, rest = rest[: room - 7], rest[room - 7 :]
            kind = bytes([(2 if is_first else 3) if rest else (1 if is_first else 4)])
            data += struct.pack("<IH", zlib.crc32(kind + piece), len(piece)) + kind + piece
            is_first = False
    return bytes(data)


def wandb_run(project, records, name="a", at=None):
    path = project / f"wandb/offline-run-20260101_000000-{name}/run-{name}.wandb"
    return put(path, framed(records), at)


class FileStore:
    def __init__(self, project, run_id="a" * 32, params=None):
        self.path = project / "mlruns/0" / run_id
        self.set_status("RUNNING")
        for key, value in (params or {}).items():
            put(self.path / "params" / key, str(value))

    def set_status(self, status):
        number = {"RUNNING": 1, "FINISHED": 3, "FAILED": 4}.get(status, 3)
        stage = "deleted" if status == "deleted" else "active"
        put(self.path / "meta.yaml", f"lifecycle_stage: {stage}\nstatus: {number}\n")

    def log(self, step, values, millisecond):
        for key, value in values.items():
            line = f"{T0 * 1000 + millisecond} {value} {step}\n"
            put(self.path / "metrics" / key, line, mode="ab")


class Database:
    def __init__(self, project, run_id="a" * 32, params=None):
        project.mkdir(parents=True, exist_ok=True)
        self.file, self._id = project / "mlflow.db", run_id
        self.path = self.file / f"trial-{run_id}"
        self._write("CREATE TABLE IF NOT EXISTS runs (run_uuid, name, status, lifecycle_stage)")
        self._write("CREATE TABLE IF NOT EXISTS params (key, value, run_uuid)")
        self._write(
            "CREATE TABLE IF NOT EXISTS metrics (key, value, timestamp, run_uuid, step, is_nan)"
        )
        self._write("INSERT INTO runs VALUES (?, 'trial', 'RUNNING', 'active')", run_id)
        for key, value in (params or {}).items():
            self._write("INSERT INTO params VALUES (?, ?, ?)", key, str(value), run_id)

    def set_status(self, status):
        column = "lifecycle_stage" if status == "deleted" else "status"
        self._write(f"UPDATE runs SET {column} = ? WHERE run_uuid = ?", status, self._id)

    def log(self, step, values, millisecond):
        for key, value in values.items():
            is_nan, largest = math.isnan(value), sys.float_info.max
            stored = 0.0 if is_nan else max(-largest, min(value, largest))
            row = key, stored, T0 * 1000 + millisecond, self._id, step, is_nan
            self._write("INSERT INTO metrics VALUES (?, ?, ?, ?, ?, ?)", *row)

    def _write(self, sql, *values):
        """Fail at once if a reader holds a lock."""
        with closing(sqlite3.connect(self.file, timeout=0)) as connection, connection:
            connection.execute("PRAGMA synchronous = OFF")
            connection.execute(sql, values)
