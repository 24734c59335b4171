"""Reads bytes and JSON from files that may be anything."""

import codecs
import json
import os
import re
import stat
from pathlib import PurePath
from typing import Any, Self

import jiter

from watcher.files.errors import BadFile
from watcher.files.values import number

MAX_BYTES = 1024**3
MAX_NESTING = 200  # jiter's own limit
TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"
LFS_POINTER = b"version https://git-lfs"  # how one begins
_HEAD = 512
_CONTROL = re.compile(r"[\x00-\x06]")
_PRINTF_WORD = rb"[-+]?(?i:nan|inf(?:inity)?)(?=\s*[,}\]])"
_HAS_PRINTF_WORD = re.compile(rb"[:,\[]\s*" + _PRINTF_WORD)
_STRING_OR_PRINTF_WORD = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|(' + _PRINTF_WORD + rb")")
_LARGE_JSON = 64 * 1024
_PARSED_BYTES_PER_BYTE = 6  # of compact rows of numbers, as Python objects


def status_of(path: str | PurePath) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None


def names_in(folder: str) -> list[str]:
    """Return the names in a folder, or none if it cannot be listed."""
    try:
        return os.listdir(folder)
    except OSError:
        return []


def read_bytes(path: str, offset: int = 0, count: int | None = None) -> bytes:
    """Return part of a regular file. Raises BadFile or OSError."""
    with _RegularFile(path) as file:
        return file.read(offset, count)


class _RegularFile:
    """An open file that is read at any offset, in as few system calls as can be."""

    def __init__(self, path: str) -> None:
        # Without O_NONBLOCK, opening a FIFO waits for a writer.
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)

    def __enter__(self) -> Self:
        try:
            status = os.fstat(self._descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise BadFile("not a regular file")
        except BaseException:
            self.__exit__()
            raise
        self._size = status.st_size
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def read(self, offset: int = 0, count: int | None = None) -> bytes:
        left = max(0, self._size - offset)
        count = left if count is None else count
        if count > MAX_BYTES:
            raise BadFile(f"larger than the limit of {MAX_BYTES // 1024**3} GiB")
        if offset > self._size:  # it may be too large for the call
            return b""
        data = more = os.pread(self._descriptor, count, offset)
        while more and len(data) < min(count, left):  # a network filesystem may give less
            data += (more := os.pread(self._descriptor, count - len(data), offset + len(data)))
        return data


def bytes_or_empty(path: str, offset: int = 0, *, count: int) -> bytes:
    """Return part of a file, or nothing if it cannot be read."""
    try:
        return read_bytes(path, offset, count)
    except (BadFile, OSError):
        return b""


def decode(data: bytes) -> str:
    """Return the text in UTF-8, UTF-16 or UTF-32 bytes, with undecodable ones replaced.

    Half of a character at the end is left out, since its writer may not be done.
    """
    return codecs.getincrementaldecoder(json.detect_encoding(data))("replace").decode(data)


def is_binary(start: bytes) -> bool:
    return bool(_CONTROL.search(decode(start[:_HEAD])))


def read_utf8(path: str, offset: int = 0, count: int | None = None) -> bytes:
    """Return part of a text file as plain UTF-8. The offset counts in that form."""
    with _RegularFile(path) as file:
        head = file.read(count=_HEAD)
        if is_binary(head):
            raise BadFile("binary data, not text")
        if head.startswith(LFS_POINTER):
            raise BadFile("a Git LFS pointer, not the file itself; run `git lfs pull`")
        if json.detect_encoding(head).startswith("utf-8"):
            mark = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
            return file.read(offset + mark, count)
        return decode(file.read()).encode()[offset:][:count]


def parse(data: bytes) -> Any:
    """Parse JSON in which NaN and infinity may be bare words. Raises ValueError or MemoryError."""
    if len(data) > _LARGE_JSON:
        # jiter aborts the process when memory runs out. This asks first, and touches no page.
        bytes(_PARSED_BYTES_PER_BYTE * len(data))
    try:
        return jiter.from_json(data, cache_mode="keys")
    except ValueError:
        if not _HAS_PRINTF_WORD.search(data):
            raise
    return jiter.from_json(_STRING_OR_PRINTF_WORD.sub(_respell, data), cache_mode="keys")


def _respell(match: re.Match[bytes]) -> bytes:
    """Return `nan` or `inf`, as `%f` writes them, in the spelling of Python's `json`."""
    return json.dumps(number(match[1].decode())).encode() if match[1] else match[0]


def parse_object(data: bytes) -> dict[str, Any] | None:
    try:
        value = parse(data)
    except ValueError:
        return None
    return value if type(value) is dict else None
