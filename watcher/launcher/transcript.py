"""Keeps what the job prints as a log file of bounded size, for the reader of printed logs."""

import os
import re
import threading
from contextlib import suppress

_LARGEST = 16 * 1024**2  # at this size, it is cut to its last quarter
_LONGEST_LINE = 16 * 1024
_BINARY = re.compile(rb"[\x00-\x06\x0e-\x1a\x1c-\x1f]")
_SKIPPED = b"\0"  # stands for the start of a line that is too long, and makes all of it binary


class Transcript:
    """Holds whole lines of text only. It is written by one thread, and closed by any."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._unfinished: dict[int, bytes] = {}  # the last line of each stream
        self._is_closed = False
        self._writing = threading.Lock()

    def add(self, stream: int, data: bytes) -> None:
        if self._is_closed or not data:
            return
        lines = (self._unfinished.pop(stream, b"") + data).splitlines(keepends=True)
        if not lines[-1].endswith((b"\n", b"\r")):
            last = lines.pop()
            self._unfinished[stream] = last if len(last) <= _LONGEST_LINE else _SKIPPED
        kept = (line for line in lines if len(line) <= _LONGEST_LINE and not _BINARY.search(line))
        text = b"".join(kept).decode(errors="replace").encode()
        with self._writing, suppress(OSError):  # a full disk loses these lines, and nothing else
            if text and not self._is_closed:
                self._append(text)

    def end_lines(self) -> None:
        """Count each stream's last line as whole, since the launch that printed it has exited."""
        for stream in list(self._unfinished):
            self.add(stream, b"\n")

    def close(self) -> None:
        """Delete the file, and keep nothing from now on."""
        with self._writing, suppress(OSError):
            self._is_closed = True
            os.unlink(self.path)

    def _append(self, text: bytes) -> None:
        with open(self.path, "a+b") as file:
            file.write(text)
            if file.tell() < _LARGEST:
                return
            file.seek(-_LARGEST // 4, os.SEEK_END)
            lines = file.read().splitlines(keepends=True)[1:]
        with open(f"{self.path}.new", "wb") as shorter:
            shorter.writelines(lines)
        os.replace(shorter.name, self.path)
