"""Follows the logs of one run's job from scan to scan, and reads one only once it has paused."""

from collections.abc import Sequence
from contextlib import suppress

from watcher.files.errors import BadFile
from watcher.jobs.output.logs import LogFile, look_at, may_have_failed, read_failure
from watcher.jobs.state import Printed
from watcher.model.job import ON_PURPOSE, Failure


class OutputFollower:
    def __init__(self) -> None:
        self.logs: list[LogFile] = []  # newest first
        self._read: dict[str, tuple[LogFile, Failure | None]] = {}
        self._survived: dict[str, int] = {}  # the offset up to which a log's errors were survived

    def look(self, paths: Sequence[str], *, at_once: bool) -> bool:
        """Read the logs that have paused, or `at_once` all of them. Return whether one grew."""
        if not (paths or self.logs):
            return False
        before = {each.path: each for each in self.logs}
        self.logs = look_at(paths)
        self._read = {log.path: self._read[log.path] for log in self.logs if log.path in self._read}
        for log in self.logs:
            # A log that is started afresh may have regained its old size by the time it pauses.
            if log.size < max(before.get(log.path, log).size, self._survived.get(log.path, 0)):
                self._read.pop(log.path, None)
                self._survived.pop(log.path, None)
            if at_once or log == before.get(log.path, log):
                with suppress(OSError, BadFile):
                    self._read_on(log, whole=at_once)
        return any(log.size != before.get(log.path, log).size for log in self.logs)

    def printed(self) -> tuple[Printed, ...]:
        """Return each log with its failure. One that has grown since it was read shows none."""
        if not self.logs:
            return ()
        read = dict(self._read.values())
        return tuple(Printed(log.path, log.written_at, read.get(log)) for log in self.logs)

    def note_progress(self, at: float) -> None:
        """Forget the errors from before this file time, which the job has survived."""
        for path, (log, failure) in self._read.items():
            # A job that has been told to stop can still save.
            if failure and log.written_at < at and failure.cause not in ON_PURPOSE:
                self._read[path], self._survived[path] = (log, None), log.size

    def _read_on(self, log: LogFile, *, whole: bool) -> None:
        earlier, failure = self._read.get(log.path, (None, None))
        if log == earlier:
            return
        if whole or failure or may_have_failed(log, earlier.size if earlier else 0):
            failure = read_failure(log, self._survived.get(log.path, 0))
        self._read[log.path] = log, failure
