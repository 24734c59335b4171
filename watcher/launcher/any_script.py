"""Makes a run of a job that has no framework to report its folder.

The run's folder lies in watcher's state. It holds what the job prints, and a list of the logs and
saves that the job writes elsewhere. It becomes a run once one of them shows a training loss.
"""

import os
import time
from contextlib import suppress

import psutil

from watcher.files.errors import BadFile
from watcher.files.run_files import File, Stamp
from watcher.files.written import WRITTEN_LIST, Written, write_written
from watcher.launcher.injected import written
from watcher.launcher.launcher import Launcher
from watcher.launcher.options import watch_of
from watcher.launcher.transcript import Transcript
from watcher.logs.cursor import LogCursor
from watcher.logs.formats import format_named, format_of, is_log, log_stamp
from watcher.logs.grouping import log_of, lone_log
from watcher.logs.parser import ParserOptions
from watcher.logs.tailer import PORTION_BYTES, Rewritten

_LOOK_EVERY = 1.0
_LOOK_AT_PROCESSES_EVERY = 5.0
_MOST_FILES = 64  # of each kind; the latest are kept
_MOST_SEARCHED = 4 * PORTION_BYTES  # a file with no loss by then is data


class AnyScript:
    def __init__(self, launcher: Launcher, name: str) -> None:
        """Begin to read the job's output. `name` is what its run is called."""
        assert launcher.link
        self.folder = os.path.join(os.path.realpath(launcher.state_dir), "runs", name)
        self.logs: list[str] = []  # in the order in which they were found
        self._launcher, self._paths = launcher, launcher.link.folder / written.PATHS
        self._saves: list[str] = []
        self._candidates: dict[str, tuple[Stamp | None, LogCursor]] = {}  # as far as searched
        self._known: set[str] = set()
        self._listed = Written()
        self._paths_read, self._looked_at, self._processes_at = 0, 0.0, 0.0
        self._is_closed = False
        with suppress(OSError):
            os.makedirs(self.folder)
        self._transcript = Transcript(os.path.join(self.folder, "output.log"))
        self._candidates[self._transcript.path] = None, LogCursor()
        if launcher.output:
            launcher.output.follow(self._transcript.add)

    @property
    def structured_log(self) -> str | None:
        """The first log that the job writes as data, and not as text for people."""
        return next((each for each in self.logs if not self._is_printed(each)), None)

    def look(self, *, has_exited: bool = False) -> None:
        """Search what the job has written for a loss. Call it often: it keeps its own pace."""
        now = time.monotonic()
        if self._is_closed or (now - self._looked_at < _LOOK_EVERY and not has_exited):
            return
        self._looked_at = now
        if has_exited and self._launcher.output:
            self._launcher.output.catch_up()
            self._transcript.end_lines()
        for path in self._reported_paths():
            self._consider(path)
        if now - self._processes_at > _LOOK_AT_PROCESSES_EVERY:
            self._processes_at = now
            for path in self._open_for_writing():
                self._consider(path)
        for path in list(self._candidates):
            if self._is_log(path):
                del self._candidates[path]
                if not (self._is_printed(path) and any(map(self._is_printed, self.logs))):
                    self.logs = [*self.logs[:1], *self.logs[1:][-_MOST_FILES:], path]

    def list_files(self) -> bool:
        """Bring the run's list of files up to date, and return whether it has changed."""
        files = Written(tuple(self.logs), tuple(self._saves), self._launcher.began_at)
        if not self.logs or self._is_closed or files == self._listed:
            return False
        with suppress(OSError):
            write_written(self.folder, files)
            self._listed = files
        return self._listed == files

    def close(self) -> None:
        """Take the run away, since a framework has reported the real one, or the job is over."""
        self._is_closed = True
        with suppress(OSError):
            os.unlink(os.path.join(self.folder, WRITTEN_LIST))
        self._transcript.close()

    def _reported_paths(self) -> list[str]:
        with suppress(OSError), open(self._paths, "rb") as file:
            file.seek(self._paths_read)
            *paths, unfinished = file.read().split(b"\0")
            self._paths_read = file.tell() - len(unfinished)
            return list(map(os.fsdecode, paths))
        return []

    def _open_for_writing(self) -> list[str]:
        """Return the files of programs that report none, such as wandb's service."""
        paths = []
        for process in self._launcher.job.processes(with_trackers=True):
            with suppress(psutil.Error, OSError):
                paths += [each.path for each in process.open_files() if each.mode != "r"]
        return list(filter(written.is_of_interest, paths))

    def _consider(self, path: str) -> None:
        if path in self._known or path.startswith(self._launcher.state_dir):
            return
        self._known.add(path)
        if path.endswith(written.SAVES):
            self._saves = [*self._saves[-_MOST_FILES:], path]
        elif not _is_own_output(path):
            self._candidates[path] = None, LogCursor()
        if len(self._candidates) > 4 * _MOST_FILES:  # the first is the transcript, if it is there
            del self._candidates[list(self._candidates)[1]]

    def _is_log(self, path: str) -> bool:
        """Read on in a file, and return whether it shows a loss or goes with one that does."""
        (before, cursor), stamp = self._candidates[path], log_stamp(path)
        if stamp is None or not os.path.isfile(path):
            return False
        with suppress(BadFile, OSError):
            named = format_named(os.path.basename(path))
            if named and self.structured_log and not self._is_printed(path):
                return named.read_head(lone_log(File(path, stamp), (), named), 0).is_log
            is_data = cursor.offset > _MOST_SEARCHED and not self._is_printed(path)
            if stamp == before or is_data or not is_log(path):
                return False
            self._candidates[path] = stamp, LogCursor()  # in case it cannot be read on
            keys = watch_of(os.getcwd(), self._launcher.options.settings).layout.keys
            log = log_of([path], {path: File(path, stamp)}, ParserOptions(keys=keys))
            tailer = log.open(cursor)
            try:
                tailer.read_portion(stop=lambda cursor: bool(cursor.loss_key))
            except Rewritten:
                self._candidates[path] = None, LogCursor()
                return False
            self._candidates[path] = None if tailer.has_more else stamp, tailer.parser.cursor
            return bool(tailer.parser.cursor.loss_key)
        return False

    def _is_printed(self, path: str) -> bool:
        return format_of(path) is format_of(self._transcript.path)


def _is_own_output(path: str) -> bool:
    """Return whether watcher's own output goes there, so that the transcript has it already."""
    with suppress(OSError):
        return any(os.path.samestat(os.stat(path), os.fstat(each)) for each in (1, 2))
    return False
