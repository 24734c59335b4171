"""Feeds a parser what was appended to a log, a chunk at a time."""

import os

from msgspec import Struct
from xxhash import xxh3_64_digest

from watcher.model.text import printable
from watcher.sources.files import read_text
from watcher.sources.folders.snapshot import File, RunFiles
from watcher.sources.logs.cursor import LogCursor
from watcher.sources.logs.formats import FORMATS, format_of
from watcher.sources.logs.parser import Parser

_CHUNK_BYTES = 1 << 20


class Rewritten(Exception):
    """The log no longer starts with what was read from it."""


class Log(Struct, frozen=True):
    name: str  # as users and the cursor know it
    format: str
    file: File


def logs_of(files: RunFiles) -> list[Log]:
    return [
        Log(printable(os.path.basename(file.path)), format_of(file.path), file)
        for file in files.logs
    ]


def read_on(log: Log, cursor: LogCursor, until: int | None = None) -> Parser:
    """The parser, once it has had all up to an offset. Raises Rewritten, BadFile or OSError."""
    parser = FORMATS[log.format].parser(cursor)
    path, cursor, size = log.file.path, parser.cursor, _CHUNK_BYTES
    length, digest = cursor.last_read
    if length and xxh3_64_digest(read_text(path, cursor.offset - length, length)) != digest:
        raise Rewritten
    while True:
        offset = cursor.offset
        data = read_text(path, offset, size if until is None else min(size, until - offset))
        parser.feed(data, is_last=len(data) < size)
        if len(data) < size:
            return parser
        size = _CHUNK_BYTES if cursor.offset > offset else 2 * size
