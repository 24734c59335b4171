"""Feeds a parser what was appended to a log, a chunk at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

from xxhash import xxh3_64_digest

from watcher.logs.cursor import LogCursor
from watcher.logs.parser import ByteParser

if TYPE_CHECKING:
    from watcher.logs.base import Log

# A portion ends with the chunk that passes either limit. Most logs fit in one.
PORTION_BYTES = 4 * 1024**2
PORTION_ROWS = 2000
_CHUNK_BYTES = 128 * 1024


class Rewritten(Exception):
    """What was read before no longer holds."""


class Tailer(ABC):
    """Reads on in one log from a cursor. Its reads raise Rewritten, BadFile or OSError."""

    def __init__(self, log: "Log", cursor: LogCursor) -> None:
        self.parser = log.format.parser(cursor, log.options)
        self.has_more = True
        self._was_another_format = type(cursor) not in (LogCursor, type(self.parser.cursor))

    def read_portion(self, stop: Callable[[LogCursor], bool] | None = None) -> None:
        """Read one portion, or less if `stop` says so after a chunk."""
        if self._was_another_format:
            raise Rewritten
        self._verify()
        parser, count, rows = self.parser, 0, len(self.parser.records) + PORTION_ROWS
        while self.has_more and count < PORTION_BYTES and len(parser.records) < rows:
            count += self._read_chunk(None)
            if count and stop and stop(parser.cursor):
                break

    def read_until(self, end: LogCursor) -> None:
        """Read as far as an earlier read came."""
        self._verify()
        while self.has_more:
            self._read_chunk(end)

    @abstractmethod
    def _verify(self) -> None:
        """Raise Rewritten unless what was read last is still there."""

    @abstractmethod
    def _read_chunk(self, end: LogCursor | None) -> int:
        """Give the parser one chunk. Return its size, or 0 if nothing in it was complete."""


class ByteTailer(Tailer):
    """Reads files that are appended to."""

    parser: ByteParser

    def __init__(self, log: "Log", cursor: LogCursor) -> None:
        super().__init__(log, cursor)
        self._files, self._read = log.files, log.format.read
        self._size = _CHUNK_BYTES

    def _verify(self) -> None:
        cursor = self.parser.cursor
        start, length, digest = cursor.last_read
        path = self._files[cursor.file].path
        if length and xxh3_64_digest(self._read(path, start, length)) != digest:
            raise Rewritten

    def _read_chunk(self, end: LogCursor | None) -> int:
        cursor, size = self.parser.cursor, self._size
        offset, is_final_file = cursor.offset, cursor.file == len(self._files) - 1
        count = size
        if end and cursor.file == end.file:
            count, is_final_file = max(0, min(size, end.offset - offset)), True
        data = self._read(self._files[cursor.file].path, offset, count)
        self.parser.feed(data, is_last=len(data) < size)
        moved = cursor.offset > offset
        self._size = _CHUNK_BYTES if moved else 2 * size
        if len(data) < size:
            self.has_more, self._size = not is_final_file, _CHUNK_BYTES
            if self.has_more:
                self.parser.next_file()
        return len(data) if moved else 0
