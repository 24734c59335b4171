"""The record file that Weights & Biases keeps of each run, online or offline.

It is framed as a LevelDB log. Blocks of 32 KiB hold pieces, and each piece has a checksum (4
bytes), a length (2), a kind (1) and its data. Joined pieces make one protobuf record.
"""

import os
import struct
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, ClassVar

from xxhash import xxh3_64_digest

from watcher.files.content import parse, read_bytes
from watcher.files.values import amount, whole
from watcher.frameworks.dialects import STEPS, plain
from watcher.frameworks.entries import flat_numbers
from watcher.logs.base import Folders, TrackerFormat
from watcher.logs.cursor import LogCursor
from watcher.logs.figures import place
from watcher.logs.job_config import CONFIG_KEYS, take_config, trainers_name
from watcher.logs.parser import ByteParser, ParserOptions
from watcher.logs.protobuf import Schema
from watcher.model.job import Failure
from watcher.model.text import printable

_MAGIC, _FILE_HEADER_BYTES = b":W&B\xe1\xbe", 7
_BLOCK_BYTES = 32 * 1024
_PIECE = struct.Struct("<IHB")
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4
_MAX_RECORD_BYTES = 4 * 1024**2  # a larger one is a table or a dump, and is skipped
_CONSOLE_BYTES = 16384  # of the latest output, in which a failure is looked for
_INTERRUPTED = 255  # the exit code that wandb records for Ctrl-C
# Trainer and Lightning log their step under these names, and then `_step` only counts rows.
_TRUE_STEPS = ("train/global_step", "trainer/global_step")
_SCHEMA = Schema(
    {
        "Record": {
            "history": (2, "Items"),
            "config": (5, "Items"),
            "sample": (7, "Sample"),
            "metric": (12, "Metric"),
            "console": (13, "Console"),
            "run": (17, "Run"),
            "exit": (18, "Exit"),
        },
        "Items": {"items": (1, "Item*")},
        "Item": {"key": (1, "bytes"), "nested_key": (2, "bytes*"), "json": (16, "bytes")},
        "Sample": {"time": (2, "Time")},
        "Time": {"seconds": (1, "int64")},
        "Metric": {"glob": (2, "bytes"), "step_key": (4, "bytes")},
        "Console": {"text": (3, "bytes")},
        "Run": {"id": (1, "bytes"), "project": (3, "bytes"), "config": (4, "Items")},
        "Exit": {"code": (1, "int32")},
    }
)


class WandbCursor(LogCursor):
    step_key: str = ""  # the one that the script defined for all its metrics
    exited_cleanly: bool = False
    row_at: float = 0.0  # when the last row was logged


class WandbParser(ByteParser):
    cursor_class = WandbCursor
    cursor: WandbCursor
    guesses_loss = True

    def __init__(self, cursor: LogCursor, options: ParserOptions) -> None:
        super().__init__(cursor, options)
        self.cursor.marks_end = True
        self.cursor.known_silence = self.cursor.known_silence or 0.0
        self._console = b""

    def feed(self, data: bytes, *, is_last: bool) -> None:
        cursor, base = self.cursor, self.cursor.offset
        at = 0 if base else _FILE_HEADER_BYTES
        if not base and not _MAGIC.startswith(data[: len(_MAGIC)]):
            cursor.refusal = "not a record file of wandb"
            cursor.offset = len(data)
        pieces: list[bytes] = []
        while at + _PIECE.size <= len(data) and not cursor.refusal:
            room = _BLOCK_BYTES - (base + at) % _BLOCK_BYTES
            if room < _PIECE.size:  # padding
                at += room
                continue
            checksum, length, kind = _PIECE.unpack_from(data, at)
            start, end = at, at + _PIECE.size + length
            if not kind or end > len(data) or zlib.crc32(data[at + 6 : end]) != checksum:
                if at + room > len(data) or (is_last and not data[at:].strip(b"\0")):
                    return  # the rest of this block has yet to be written
                at, pieces = at + room, []
                cursor.offset, cursor.damaged = base + at, cursor.damaged + 1
                continue
            at, piece = end, data[at + _PIECE.size : end]
            if kind in (_WHOLE, _FIRST):
                pieces = [piece]
            elif 0 < len(pieces) * _BLOCK_BYTES < _MAX_RECORD_BYTES:
                pieces.append(piece)
            else:  # it belongs to a record that is damaged or too large
                pieces = []
            if kind in (_FIRST, _MIDDLE) and pieces:
                continue
            cursor.offset = base + end
            cursor.last_read = base + start, 4, xxh3_64_digest(data[start : start + 4])
            if pieces and (record := _SCHEMA.decode("Record", b"".join(pieces))):
                self._take(record)
            pieces = []

    def _take(self, record: Any) -> None:
        cursor = self.cursor
        if record.HasField("history"):
            self._take_history(_values(record.history.items))
        elif record.HasField("console"):
            self._console = (self._console + record.console.text)[-_CONSOLE_BYTES:]
        elif record.HasField("sample") and cursor.row_at:
            cursor.known_silence = max(0.0, record.sample.time.seconds - cursor.row_at)
        elif record.HasField("metric") and record.metric.glob == b"*":
            if plain(key := _text(record.metric.step_key)) in STEPS:
                cursor.step_key = key
        elif record.HasField("config"):
            take_config(cursor, _values(record.config.items, CONFIG_KEYS))
        elif record.HasField("run"):
            # Lightning saves to this folder beside `wandb`, and its config does not say so.
            usual = f"{_text(record.run.project)}/{_text(record.run.id)}"
            cursor.output_dir = cursor.output_dir or usual
            take_config(cursor, _values(record.run.config.items, CONFIG_KEYS))
        elif record.HasField("exit") and not cursor.ended:
            code = record.exit.code
            cursor.exited_cleanly = not code
            cursor.failure = _failure(code, self._console) if code else None
        cursor.ended |= cursor.exited_cleanly  # the row that was held back may follow the exit

    def _take_history(self, entry: dict[str, Any]) -> None:
        cursor = self.cursor
        if not cursor.step_key:
            cursor.step_key = next((key for key in _TRUE_STEPS if key in entry), "")
        step = whole(entry.pop(cursor.step_key or "_step", None))
        time = amount(entry.get("_timestamp"))
        cursor.row_at, cursor.known_silence = time or cursor.row_at, 0.0
        # Names with an underscore are wandb's own, and a value with a `_type` is a picture or such.
        values = flat_numbers(
            {
                trainers_name(key) if cursor.by_trainer else key: value
                for key, value in entry.items()
                if not (key.startswith("_") or (type(value) is dict and "_type" in value))
                and f"{key.rpartition('/')[0]}/_type" not in entry
            }
        )
        if values and (row := place(self, values, step, time)):
            self.add(row)


class WandbFormat(TrackerFormat):
    parser = WandbParser
    names = r"run-.+\.wandb"
    paths = r".*\.wandb"
    homes: ClassVar = {"wandb": r"(offline-)?run-.+|wandb"}

    def recognizes(self, start: bytes) -> bool:
        return start.startswith(_MAGIC)

    def read(self, path: str, offset: int, count: int) -> bytes:
        return read_bytes(path, offset, count)

    def own_folders(self, folder: str) -> Collection[str]:
        return ("files", "logs", "tmp")

    def owners(
        self, folder: str, names: Sequence[str], around: Folders
    ) -> Iterator[tuple[str, str]]:
        for name in names:
            yield from self.tied(folder, os.path.join(folder, name), around)


def _values(items: Iterable[Any], wanted: Collection[str] | None = None) -> dict[str, Any]:
    """Return the items by name. The parts of a nested key are joined with a slash."""
    values = {}
    for item in items:
        name = _text(item.key or b"/".join(item.nested_key))
        if wanted is None or name in wanted:
            with suppress(ValueError):
                values[name] = parse(item.json)
    return values


def _text(data: bytes) -> str:
    return printable(data.decode(errors="replace"))


def _failure(code: int, console: bytes) -> Failure:
    from watcher.jobs.output.classify import failure_in  # its tables are slow to compile

    if code == _INTERRUPTED:
        return Failure("cancelled", keyboard=True)
    return failure_in(console) or Failure("exception", f"wandb recorded exit code {code}")
