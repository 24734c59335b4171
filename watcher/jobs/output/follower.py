"""Follows the logs of one run's job from sweep to sweep, and reads one only once it has paused."""

from collections.abc import Iterable
from contextlib import suppress

from watcher.files.errors import BadFile
from watcher.jobs.output.logs import LogFile, look_at, may_have_failed, read_failure
from watcher.model.job import Failure

BY_SCHEDULER = ("time_limit", "preempted", "cancelled")  # a job can still save after these
_SAME_MOMENT_SECONDS = 10.0


class OutputFollower:
    def __init__(self) -> None:
        self.logs: list[LogFile] = []  # newest first
        self._read: dict[str, tuple[LogFile, Failure | None]] = {}
        self._survived: dict[str, int] = {}  # the offset up to which a log's errors were

    def look(self, paths: Iterable[str], *, at_once: bool) -> bool:
        """Returns whether a log has grown. `at_once`: read it even so."""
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

    def failure(self, since: float) -> tuple[Failure, LogFile] | None:
        """The first cause in the logs that were written to after this file time."""
        found = [
            (failure, log)
            for log, failure in self._read.values()
            if failure and log.written_at >= since and log in self.logs
        ]
        return min(found, key=lambda each: (each[0].vagueness, -each[1].written_at), default=None)

    def note_progress(self, at: float) -> None:
        """An error from before this file time was survived, however the log goes on."""
        for path, (log, failure) in self._read.items():
            if failure and log.written_at < at and failure.cause not in BY_SCHEDULER:
                self._read[path], self._survived[path] = (log, None), log.size

    def is_latest(self, log: LogFile) -> bool:
        """Progress can go to one file and errors to another."""
        return self.logs[0].written_at - log.written_at < _SAME_MOMENT_SECONDS

    def _read_on(self, log: LogFile, *, whole: bool) -> None:
        earlier, failure = self._read.get(log.path, (None, None))
        if log == earlier:
            return
        if whole or failure or may_have_failed(log, earlier.size if earlier else 0):
            failure = read_failure(log, self._survived.get(log.path, 0))
        self._read[log.path] = log, failure
