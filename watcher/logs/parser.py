"""What the parsers of all formats share. A parser never opens a file."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_digest

from watcher.files.content import parse_object
from watcher.frameworks.key_roles import Keys
from watcher.frameworks.steps import Trail
from watcher.frameworks.translator import Translator
from watcher.logs.cursor import LogCursor, Record
from watcher.model.rows import Row

MAX_LINE_BYTES = 16 * 1024**2
_REPEATED_WITHIN, _DIGEST_BYTES = 32, 8  # a repeat of any of the last so many lines is known
_EARLIER_DIGESTS = (_REPEATED_WITHIN - 1) * _DIGEST_BYTES
_MAX_RESYNCS = 8


Launch = tuple[int, int]  # its number, and the last step that it kept of the ones before


class ParserOptions(Struct, frozen=True):
    """What a parser is told beyond the bytes of its log."""

    keys: Keys = ()
    evaluates: bool = False  # all that this log holds is of the validation set
    beside_trainer: bool = False  # the run has Trainer's state files
    marks_rows: bool = True  # a later read may go on from any row, so each gets its own cursor
    at_rest: bool = False  # there will be no later read, so a last line counts without its end
    launches: tuple[Launch, ...] = ()  # known from a read ahead, so what they redo is left out


class Parser:
    """Moves a copy of a cursor on, and gathers the rows that it passes."""

    cursor_class: ClassVar[type[LogCursor]] = LogCursor
    guesses_loss: ClassVar[bool] = False  # a loss of an unknown name counts, if it is the only one

    def __init__(self, cursor: LogCursor, options: ParserOptions) -> None:
        """Begin at a copy of the cursor. A plain `LogCursor()` is the start of any format."""
        is_own = type(cursor) is self.cursor_class
        self.cursor, self.options = replace(cursor) if is_own else self.cursor_class(), options
        self.counted_step = False  # the last entry had no step, so it was given the next
        self.records: list[Record] = []  # without those that a later launch did again
        self.cut: int | None = None  # rows past this step, read earlier, no longer hold
        self.launches: list[Launch] = []
        trail = Trail(clock=cursor.clock, loss_key=cursor.loss_key)
        self.translator = Translator(
            trail, keys=options.keys, any_trainer=True, guesses_loss=self.guesses_loss
        )
        self._redone_after = self._next_cut()

    def add(self, row: Row) -> None:
        cursor, trail = self.cursor, self.translator.trail
        if row.loss is not None and row.step != cursor.loss_step:
            cursor.gap, cursor.loss_step = row.step - max(0, cursor.loss_step), row.step
        cursor.clock, cursor.loss_key = trail.clock, trail.loss_key
        if row.step <= self._redone_after:
            self.records.append(Record(row, replace(cursor) if self.options.marks_rows else cursor))

    def relaunch(self, keep_until: int) -> None:
        """Note that training starts again, and drop the rows after the step that it keeps."""
        cursor = self.cursor
        cursor.launch += 1
        cursor.reached, cursor.joined_at = max(cursor.reached, cursor.step), keep_until
        cursor.step, cursor.loss_step = max(0, keep_until), min(cursor.loss_step, keep_until)
        cursor.ended, cursor.failure, cursor.elapsed = False, None, None
        self.launches.append((cursor.launch, keep_until))
        self._redone_after = self._next_cut()
        if self.launches[-1] not in self.options.launches:
            self.cut = keep_until if self.cut is None else min(self.cut, keep_until)
        while self.records and self.records[-1].row.step > keep_until:
            self.records.pop()

    def _next_cut(self) -> float:
        later = [step for launch, step in self.options.launches if launch > self.cursor.launch]
        return min(later, default=math.inf)


class ByteParser(Parser, ABC):
    """Parses a log that is a stream of bytes."""

    @abstractmethod
    def feed(self, data: bytes, *, is_last: bool) -> None:
        """Parse the bytes at the cursor's offset, and move it past all that is complete."""

    def next_file(self) -> None:
        cursor = self.cursor
        cursor.file, cursor.offset, cursor.last_read = cursor.file + 1, 0, (0, 0, b"")
        cursor.in_new_file = True


class LineCursor(LogCursor):
    recent: bytes = b""  # digests of the latest lines that had a step


class LineParser(ByteParser):
    """Parses one entry a line. A half-written line waits, and a damaged one is skipped.

    Several ranks may each write the same line, so a repeat is skipped too. That is known only of
    a line with a step: without one, a loss that is stuck gives the same line again and again.
    """

    cursor_class: ClassVar[type[LogCursor]] = LineCursor
    cursor: LineCursor
    shows_its_end = True  # half of a line never passes for a whole one

    @abstractmethod
    def row(self, entry: dict[str, Any]) -> Row | None:
        """Return the entry's row, if it has one. Whatever else it says goes into the cursor."""

    def entry(self, line: bytes) -> dict[str, Any] | None:
        """Return the line's fields, or `None` if it is damaged or incomplete."""
        return parse_object(line)

    def feed(self, data: bytes, *, is_last: bool) -> None:
        cursor = self.cursor
        is_last = is_last and (self.shows_its_end or self.options.at_rest)
        for line in data.splitlines(keepends=True):
            whole = line[-1] in b"\n\r"
            entry = self.entry(line) if whole or is_last else None
            if entry is None and not whole and len(line) < MAX_LINE_BYTES:
                break
            cursor.last_read = cursor.offset, len(line), xxh3_64_digest(line)
            cursor.offset += len(line)
            text = line.strip()
            digest = xxh3_64_digest(text)
            if not text or cursor.recent.find(digest) >= 0:  # several times as fast as `in`
                continue
            if entry is None:
                cursor.damaged += 1
                entry = _after_torn_line(text)
            self.counted_step = False
            row = None if entry is None else self.row(entry)
            if not self.counted_step:
                cursor.recent = cursor.recent[-_EARLIER_DIGESTS:] + digest
            if row is not None:
                self.add(row)

    def pass_over(self, lines: Sequence[bytes], rows: Sequence[Row]) -> None:
        """Add the training rows of lines that tell the cursor nothing that the next line won't."""
        cursor = self.cursor
        cursor.offset += sum(map(len, lines))
        digests = (xxh3_64_digest(line.strip()) for line in lines[-_REPEATED_WITHIN:])
        cursor.recent = (cursor.recent + b"".join(digests))[-_REPEATED_WITHIN * _DIGEST_BYTES :]
        cursor.step = cursor.loss_step = rows[-1].step
        self.records += [Record(row, cursor) for row in rows if row.step <= self._redone_after]


def _after_torn_line(text: bytes) -> dict[str, Any] | None:
    """Return the entry that a new launch appended to half of a line."""
    at = 0
    for _ in range(_MAX_RESYNCS):
        at = text.find(b'{"', at + 1)
        if at < 0:
            break
        if entry := parse_object(text[at:]):
            return entry
    return None
