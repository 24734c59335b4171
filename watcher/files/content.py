"""Reads bytes and JSON from files that may be anything."""

import codecs
import json
import os
import re
import stat
from pathlib import PurePath
from typing import Any

import jiter

from watcher.files.errors import BadFile

MAX_BYTES = 1024**3
MAX_NESTING = 200  # jiter's own limit
TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"
LFS_POINTER = b"version https://git-lfs"  # how one begins
_HEAD = 512
_CONTROL = re.compile(r"[\x00-\x06]")


def status_of(path: str | PurePath) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None


def names_in(folder: str) -> list[str]:
    """Empty if it cannot be listed."""
    try:
        return os.listdir(folder)
    except OSError:
        return []


def read_bytes(path: str, offset: int = 0, count: int | None = None) -> bytes:
    # Without O_NONBLOCK, opening a FIFO waits for a writer.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise BadFile("not a regular file")
        if count is None:
            count = max(0, status.st_size - offset)
        if count > MAX_BYTES:
            raise BadFile(f"larger than the limit of {MAX_BYTES // 1024**3} GiB")
        with open(descriptor, "rb", closefd=False) as file:
            file.seek(offset)
            return file.read(count)
    finally:
        os.close(descriptor)


def bytes_or_empty(path: str, offset: int = 0, *, count: int) -> bytes:
    """For a file that the caller can do without."""
    try:
        return read_bytes(path, offset, count)
    except (BadFile, OSError):
        return b""


def read_text(path: str, offset: int = 0, count: int | None = None) -> bytes:
    """The file as UTF-8 without a byte order mark, from an offset into that form."""
    head = read_bytes(path, count=_HEAD)
    encoding = json.detect_encoding(head)
    # JSON is mostly ASCII, so in a wide encoding about half of its bytes are zero.
    too_few_zeros = not encoding.startswith("utf-8") and head.count(0) < len(head) // 8
    if too_few_zeros or _CONTROL.search(head.decode(encoding, "replace")):
        raise BadFile("binary data, not JSON")
    if head.startswith(LFS_POINTER):
        raise BadFile("a Git LFS pointer, not the file itself; run `git lfs pull`")
    if encoding == "utf-8":
        return read_bytes(path, offset, count)
    if encoding == "utf-8-sig":
        return read_bytes(path, offset + len(codecs.BOM_UTF8), count)
    return read_bytes(path).decode(encoding, "ignore").encode()[offset:][:count]


def parse(data: bytes) -> Any:
    """JSON with the bare NaN and Infinity that Trainer writes. Raises ValueError."""
    return jiter.from_json(data, cache_mode="keys")


def parse_object(data: bytes) -> dict[str, Any] | None:
    try:
        value = parse(data)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
