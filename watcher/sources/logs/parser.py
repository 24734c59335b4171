"""What the parsers of all formats share. A parser sees bytes, never a file."""

from abc import ABC, abstractmethod
from typing import Any

from msgspec.structs import replace
from xxhash import xxh3_64_digest

from watcher.model.rows import Row
from watcher.sources.dialects import Translator
from watcher.sources.files import parse_object
from watcher.sources.logs.cursor import LogCursor, Record
from watcher.sources.steps import Trail

_REMEMBERED_LINES = 32
_DIGEST_BYTES = 8
_MAX_RESYNCS = 8


class Parser(ABC):
    """Moves a copy of a cursor on, and gathers the rows that it passes."""

    def __init__(self, cursor: LogCursor) -> None:
        self.cursor = replace(cursor)
        self.records: list[Record] = []  # without those that a later launch did again
        self.cut: int | None = None  # rows past this step, read earlier, no longer hold
        trail = Trail(clock=cursor.clock, loss_key=cursor.loss_key)
        self.translator = Translator(trail, any_trainer=True)

    @abstractmethod
    def feed(self, data: bytes, *, is_last: bool) -> None:
        """Parse the bytes at the cursor's offset, and move it past all that is complete."""

    def add(self, row: Row) -> None:
        cursor, trail = self.cursor, self.translator.trail
        if row.loss is not None:
            cursor.gap, cursor.loss_step = row.step - max(0, cursor.loss_step), row.step
        cursor.clock, cursor.loss_key = trail.clock, trail.loss_key
        self.records.append(Record(row, replace(cursor)))

    def relaunch(self, keep_until: int) -> None:
        """Training starts again, and redoes the steps after this one."""
        cursor = self.cursor
        cursor.launch += 1
        cursor.reached, cursor.joined_at = max(cursor.reached, cursor.step), keep_until
        cursor.step, cursor.loss_step = max(0, keep_until), min(cursor.loss_step, keep_until)
        cursor.ended, cursor.failure, cursor.elapsed, cursor.row_elapsed = False, None, None, 0.0
        self.cut = keep_until if self.cut is None else min(self.cut, keep_until)
        while self.records and self.records[-1].row.step > keep_until:
            self.records.pop()


class LineParser(Parser):
    """One entry a line. A half-written line waits, and a repeated or damaged one is skipped."""

    @abstractmethod
    def row(self, entry: dict[str, Any]) -> Row | None:
        """The entry's row, if it has one. Whatever else it says goes into the cursor."""

    def entry(self, line: bytes) -> dict[str, Any] | None:
        """`None` if the line is damaged or incomplete."""
        return parse_object(line)

    def feed(self, data: bytes, *, is_last: bool) -> None:
        cursor = self.cursor
        for line in data.splitlines(keepends=True):
            whole = line.endswith((b"\n", b"\r"))
            entry = self.entry(line) if whole or is_last else None
            if entry is None and not whole:
                break
            cursor.offset += len(line)
            cursor.last_read = len(line), xxh3_64_digest(line)
            text = line.strip()
            digest = xxh3_64_digest(text)
            if not text or digest in cursor.recent:
                continue
            cursor.recent = cursor.recent[-_DIGEST_BYTES * (_REMEMBERED_LINES - 1) :] + digest
            if entry is None:
                cursor.damaged += 1
                entry = _after_torn_line(text)
            if entry is not None and (row := self.row(entry)) is not None:
                self.add(row)


def _after_torn_line(text: bytes) -> dict[str, Any] | None:
    """The line that a new launch appended to half of one."""
    at = 0
    for _ in range(_MAX_RESYNCS):
        at = text.find(b'{"', at + 1)
        if at < 0:
            break
        if entry := parse_object(text[at:]):
            return entry
    return None
