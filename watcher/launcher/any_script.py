"""Makes a run of a job that has no framework to report its folder.

The run's folder lies in watcher's state. It holds what the job prints, and a list of the logs and
saves that the job writes elsewhere. It becomes a run once one of them shows a training loss.
"""

import os
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from watcher.checkpoints.weights.verify import files_of, verify
from watcher.files.content import status_of
from watcher.files.errors import BadFile
from watcher.files.names import is_saved_file
from watcher.files.run_files import File, Stamp, modified_at
from watcher.files.written import WRITTEN_LIST, Written, write_written
from watcher.frameworks.single_files import step_of
from watcher.launcher.injected import written
from watcher.launcher.launcher import Launcher
from watcher.launcher.options import folder_watch
from watcher.launcher.transcript import Transcript
from watcher.logs.formats import format_of, is_log, is_log_name, log_stamp, logs_with
from watcher.logs.grouping import first_rows, lone_log
from watcher.logs.printed_files import ends_non_finite
from watcher.model.incident import Incident
from watcher.model.snapshot import Checkpoint
from watcher.rules import non_finite

_LOOK_EVERY = 1.0
_LOOK_AT_PROCESSES_EVERY = 5.0
_LOG_PATIENCE = 3.0  # seconds that a structured log gets to show a NaN that was printed
_MOST_FILES = 64  # of each kind; the latest are kept
_MOST_SEARCHED = 1024**2  # a text file with no loss by then is data


class AnyScript:
    def __init__(self, launcher: Launcher, name: str) -> None:
        """Begin to read the job's output. `name` is what its run is called."""
        assert launcher.link
        self.folder = os.path.join(os.path.realpath(launcher.state_dir), "runs", name)
        self.logs: list[str] = []  # in the order in which they were found
        self._launcher, self._paths = launcher, launcher.link.folder / written.PATHS
        self._printed: list[str] = []  # those of the logs that are text for people
        self._printed_leads = False
        self._nan_printed_at: float | None = None
        self._saves: list[str] = []
        self._candidates: dict[str, Stamp | None] = {}  # as they were when last searched
        self._databases: list[str] = []
        self._sought_runs: set[str] = set()  # the ids of MLflow runs
        self._keys = folder_watch(os.getcwd(), launcher.options.settings).layout.keys
        self._known: set[str] = set()
        self._listed = Written()
        self._paths_read, self._looked_at, self._processes_at = 0, 0.0, 0.0
        self._is_closed = False
        with suppress(OSError):
            os.makedirs(self.folder)
        self._transcript = Transcript(os.path.join(self.folder, "output.log"))
        self._candidates[self._transcript.path] = None
        if launcher.output:
            launcher.output.follow(self._transcript.add)

    @property
    def structured_log(self) -> str | None:
        """The first log that the job writes as data, and not as text for people."""
        return next((each for each in self.logs if each not in self._printed), None)

    @property
    def source(self) -> str:
        """Where the loss comes from, for people."""
        log = self.structured_log or self.logs[0]
        return "printed output" if log == self._transcript.path else log

    def look(self, *, has_exited: bool = False) -> None:
        """Search what the job has written for a loss. Call it often: it keeps its own pace."""
        now = time.monotonic()
        # A save must be known before the rows that follow it are judged.
        for path in [] if self._is_closed else self._reported_paths():
            self._consider(path)
        if self._is_closed or (now - self._looked_at < _LOOK_EVERY and not has_exited):
            return
        self._looked_at = now
        if has_exited and self._launcher.output:
            self._launcher.output.catch_up()
            self._transcript.end_lines()
        if now - self._processes_at > _LOOK_AT_PROCESSES_EVERY:
            self._processes_at = now
            for path in self._open_for_writing():
                self._consider(path)
        self._find_runs_in_databases()
        if self._nan_printed_at is None and self._printed and self.structured_log:
            self._nan_printed_at = now if any(map(self._ends_with_nan, self._printed)) else None
        for path in list(self._candidates):
            with suppress(BadFile, OSError):
                if self._is_log(path):
                    del self._candidates[path]
                    self.logs = [*self.logs[-_MOST_FILES:], path]
                    self._printed = [each for each in self.logs if format_of(each).is_fallback]

    def list_files(self, found: Sequence[Incident]) -> bool:
        """Bring the run's list of files up to date, and return whether it has changed.

        `found` is what the rules have found in the listed logs.
        """
        self._printed_leads = self._printed_leads or self._printed_was_first(found)
        logs = self._printed if self._printed_leads else self.logs
        files = Written(tuple(logs), tuple(self._saves), self._launcher.began_at)
        if not self.logs or self._is_closed or files == self._listed:
            return False
        with suppress(OSError):
            write_written(self.folder, files)
            self._listed = files
        return self._listed == files

    def last_save(self) -> Checkpoint | None:
        """Return the latest sound file of weights that the job has written."""
        saves = [
            Checkpoint(path, step_of(path) or 0, modified_at(status))
            for path in self._saves
            if is_saved_file(os.path.basename(path)) and (status := status_of(path))
        ]
        saves.sort(key=lambda each: -each.written_at)
        return next((c for c in saves if not verify(c.path, files_of(c.path)).flaw), None)

    def close(self) -> None:
        """Take the run away, since a framework has reported the real one, or there is none."""
        self._is_closed = True
        with suppress(OSError):
            os.unlink(os.path.join(self.folder, WRITTEN_LIST))
        self._transcript.close()

    def _printed_was_first(self, found: Sequence[Incident]) -> bool:
        """Return whether printed output has shown a fault that no structured log shows yet.

        Such a log is held in a buffer. It would tell of the fault late, or a second time.
        """
        if all(each in self._printed for each in self._listed.logs):
            return bool(found)
        if any(each.fault.rule == non_finite.NAME for each in found):
            self._nan_printed_at = None
        since = self._nan_printed_at
        return since is not None and time.monotonic() - since > _LOG_PATIENCE

    def _ends_with_nan(self, path: str) -> bool:
        with suppress(BadFile, OSError):
            if stamp := log_stamp(path):
                return ends_non_finite(lone_log(File(path, stamp), self._keys))
        return False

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
        elif path.endswith(written.DATABASES):
            self._databases.append(path)
        elif path.startswith(written.MLFLOW_RUN):
            self._sought_runs.add(os.path.basename(path))
        elif whole := logs_with(path):  # MLflow's file store has a file for each metric
            self._candidates |= {each: None for each in whole if each not in self.logs}
        elif not _is_own_output(path):
            self._candidates[path] = None
        if len(self._candidates) > 4 * _MOST_FILES:  # the first may be the transcript
            del self._candidates[list(self._candidates)[1]]

    def _find_runs_in_databases(self) -> None:
        """Find the job's own MLflow runs. Other jobs may log to the same database."""
        for database in self._databases if self._sought_runs else ():
            with suppress(BadFile, OSError):
                for log in logs_with(database):
                    if log.endswith(tuple(self._sought_runs)):
                        self._sought_runs = {id_ for id_ in self._sought_runs if id_ not in log}
                        self._candidates[log] = None

    def _is_log(self, path: str) -> bool:
        """Return whether a file shows a loss, or goes with one that does. Raises BadFile."""
        before, stamp = self._candidates[path], log_stamp(path)
        if stamp is None or (os.path.exists(path) and not os.path.isfile(path)):
            return False
        log, searched = lone_log(File(path, stamp), self._keys), before[1] if before else 0
        is_beside_one = self.structured_log and is_log_name(os.path.basename(path))
        if log.format.is_fallback or is_beside_one:
            self._candidates[path] = stamp
            return stamp != before and log.format.read_head(log, searched).is_log
        if stamp == before or (log.format.is_text and searched > _MOST_SEARCHED):
            return False
        self._candidates[path] = stamp
        return is_log(path) and any(row.loss is not None for row in first_rows(log))


def _is_own_output(path: str) -> bool:
    """Return whether watcher's own output goes there, so that the transcript has it already."""
    with suppress(OSError):
        return any(os.path.samestat(os.stat(path), os.fstat(each)) for each in (1, 2))
    return False
