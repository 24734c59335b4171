"""Compares large state files by their ends. Each repeats the whole history, so reading them all
would cost the square of a run's length."""

import re

from msgspec import Struct

from watcher.files.content import bytes_or_empty, parse_object
from watcher.files.run_files import File
from watcher.files.values import whole

WORTH_IT = 32 * 1024  # a smaller file is simply read
_ENDS = 4096
_ANCHOR = 512  # a few rows, each with a loss that no other attempt repeats
_OPENING, _CLOSING = b'\n  "log_history": [', b"\n  ]"
_UNINDENTED = re.compile(rb"\n[^ \0]")


class Outline(Struct, frozen=True, gc=False):
    path: str
    step: int
    start: int  # of the history in the file
    length: int
    first: bytes
    last: bytes

    def repeats(self, earlier: "Outline") -> bool:
        if self.first != earlier.first or self.length < earlier.length:
            return False
        at = self.start + earlier.length - _ANCHOR
        return bytes_or_empty(self.path, at, count=_ANCHOR) == earlier.last


def outline_of(file: File) -> Outline | None:
    """Return the ends of a file's history, if it is large, whole, and in Trainer's layout."""
    path, size = file.path, file.stamp[1]
    head, tail = _ends(path, size)
    start, end = head.find(_OPENING) + len(_OPENING), tail.find(_CLOSING)
    if not (len(_OPENING) <= start <= _ENDS - _ANCHOR and end >= _ANCHOR):
        return None
    step = whole((parse_object(head[:start] + tail[end:]) or {}).get("global_step"))
    if step is None:
        return None
    length = size - _ENDS + end - start
    return Outline(path, step, start, length, head[start:][:_ANCHOR], tail[:end][-_ANCHOR:])


def is_cut_short(path: str, size: int) -> bool:
    """Return whether a large file is half written, as is usual since Trainer writes in place."""
    head, tail = _ends(path, size)
    return head.startswith(b'{\n  "') and b'\n      "' in tail and not _UNINDENTED.search(tail)


def _ends(path: str, size: int) -> tuple[bytes, bytes]:
    if size < WORTH_IT:
        return b"", b""
    return bytes_or_empty(path, count=_ENDS), bytes_or_empty(path, size - _ENDS, count=_ENDS)
