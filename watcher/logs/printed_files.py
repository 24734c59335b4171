"""The files that hold what a job printed. `printed` finds the rows in them."""

import codecs
import math
import time
from collections.abc import Sequence

from watcher.files.content import is_binary, read_bytes, read_utf8
from watcher.files.run_files import File
from watcher.files.values import NON_FINITE
from watcher.jobs.output.logs import OUTPUT_NAMES
from watcher.logs.base import LEFT_BEHIND_SECONDS, Format, Head, Log
from watcher.logs.cursor import LogCursor
from watcher.logs.printed import PrintedParser

_WINDOW_BYTES = 256 * 1024  # at each end of a file, in which a scan looks for training
_CONTEXT_BYTES = 32 * 1024  # that are read again, since one line alone may prove nothing
_STEP_BYTES = 8 * 1024
_WATCHED_SECONDS = 7 * 86400.0  # an older file that shows no training is not expected to


class PrintedFormat(Format):
    parser = PrintedParser
    names = OUTPUT_NAMES
    is_fallback = True
    urgent = NON_FINITE

    def recognizes(self, start: bytes) -> bool:
        return not is_binary(start)

    def read(self, path: str, offset: int, count: int) -> bytes:
        # A job may print any bytes at all, so they are not refused.
        is_wide = read_bytes(path, count=2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        return (read_utf8 if is_wide else read_bytes)(path, offset, count)

    def read_head(self, log: Log, known: int) -> Head:
        size = log.file.stamp[1]
        last = max(0, known - _CONTEXT_BYTES, size - _WINDOW_BYTES)
        if any(self._shows_training(log, start) for start in {last if known else 0, last}):
            return Head(is_log=True)
        is_recent = time.time() - log.file.written_at < _WATCHED_SECONDS
        return Head(is_log=False, may_become_log=is_recent, is_final=False)

    def choose(self, files: Sequence[File]) -> Sequence[File]:
        """Keep one file. Several that grow together are copies, or the output of several ranks."""
        since = max(file.written_at for file in files) - LEFT_BEHIND_SECONDS
        return [min((f for f in files if f.written_at >= since), key=lambda file: file.path)]

    def _shows_training(self, log: Log, start: int) -> bool:
        data = self.read(log.file.path, start, _WINDOW_BYTES)
        parser, end = PrintedParser(LogCursor(), log.options), 0
        while end < len(data) and not parser.cursor.loss_key:
            end = 2 * end + _STEP_BYTES
            parser.feed(data[parser.cursor.offset : end], is_last=end >= len(data))
        return bool(parser.cursor.loss_key)


def ends_non_finite(log: Log) -> bool:
    """Return whether one of the latest printed losses is not finite. Raises BadFile or OSError."""
    start = max(0, log.file.stamp[1] - _CONTEXT_BYTES)
    parser = PrintedParser(LogCursor(), log.options)
    parser.feed(log.format.read(log.file.path, start, _CONTEXT_BYTES), is_last=False)
    return not all(math.isfinite(each.row.loss or 0.0) for each in parser.records)
