"""Finds the files that a run's job prints to, and reads their ends."""

import glob
import os
import re
import stat
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from watcher.files.content import bytes_or_empty, names_in, read_bytes, status_of
from watcher.files.run_files import modified_at
from watcher.model.job import Failure
from watcher.model.paths import is_under

_OUTPUT_NAME = re.compile(
    r"[^._].*\.(?:log|out|err|stdout|stderr|[oe]\d+)|std(?:out|err).*"
    r"|(?:.*[_.-])?(?:log|logs|out|output|err|console)(?:[_.-]?(?:rank)?\d+)?\.txt"
)
_JOB_NAME = re.compile(r"slurm|train|job|nohup|^run|^std|^output")
_OTHER_TASK = re.compile(
    r"(?!.*train).*(?:eval|infer|predict|merge|convert|load|monitor|smi)"
    r"|logs/debug"  # a tracker's own log, with errors that it has got over
)
# The files that may hold a training job's output.
OUTPUT_NAMES = f"(?!{_OTHER_TASK.pattern})(?:{_OUTPUT_NAME.pattern})"
_SUBFOLDERS = ("logs", "log", "slurm", "slurm_logs")
_BESIDE = (".log", ".out", ".err")
_PER_PROCESS = re.compile(r"rank|worker|node|gpu|task")
_MOST_LOGS = 8
_MOST_SHARED_LOGS = 200
_HEAD_BYTES = 32 * 1024
_OVERLAP_BYTES, _WORD_BYTES = 1024, 32  # a look can fall inside a traceback, or a word
_GLANCE_BYTES = 32 * 1024  # a failure, or what follows from it, shows this near the end
_SHARED_FOR_SECONDS = 30.0


class LogFile(Struct, frozen=True):
    path: str
    size: int
    written_at: float


def look_at(paths: Iterable[str]) -> list[LogFile]:
    """Return the paths that are files, newest first."""
    found = [
        LogFile(path, status.st_size, modified_at(status))
        for path in dict.fromkeys(paths)
        if (status := status_of(path)) and stat.S_ISREG(status.st_mode)
    ]
    return sorted(found, key=lambda each: (each.written_at, len(each.path), each.path))[::-1]


def read_failure(log: LogFile, after: int = 0) -> Failure | None:
    """Return the failure that a log ends in, past an offset. Raises OSError or BadFile."""
    from watcher.jobs.output.classify import TAIL_BYTES, failure_in  # slow to load
    from watcher.jobs.output.patterns import OF_TRAINING

    start = max(after, (log.size - TAIL_BYTES) // 2 * 2)
    tail = read_bytes(log.path, start, log.size - start)
    if start > after:  # half a line could be half a secret
        tail = re.sub(rb"\A[^\r\n]*", b"", tail) or tail
    failure = failure_in(tail)
    if failure and not (_JOB_NAME.search(os.path.basename(log.path)) or OF_TRAINING.search(tail)):
        return replace(failure, certain=False)
    return failure


def may_have_failed(log: LogFile, since: int) -> bool:
    """Glance at what has been added past an offset for a failure. Raises OSError or BadFile."""
    from watcher.jobs.output.classify import failure_in, may_tell_of_failure

    since = since if since < log.size else 0
    start = max(0, since - _OVERLAP_BYTES, log.size - _GLANCE_BYTES)
    text = read_bytes(log.path, start, log.size - start)
    added = text[max(0, since - start - _WORD_BYTES) :]
    return may_tell_of_failure(added) and failure_in(text) is not None


class LogFinder:
    """Finds runs' logs. Many can share one folder, so what was read of it is kept for a while."""

    def __init__(self) -> None:
        self._matches: dict[str, tuple[float, list[LogFile]]] = {}
        self._heads: dict[str, bytes] = {}

    def find(self, run: str, patterns: Sequence[str] = (), job: str | None = None) -> list[str]:
        """Return the latest attempt's logs. `patterns` are `job_logs`; `job` is Slurm's id."""
        logs = look_at([*_itself(run), *_inside(run), *(run + suffix for suffix in _BESIDE)])
        for pattern in patterns:
            whole = os.path.normpath(os.path.join(glob.escape(run), os.path.expanduser(pattern)))
            if is_under(whole, glob.escape(run)):
                logs += look_at(glob.glob(whole, recursive=True))
            else:
                logs += self._own(run, self._shared(whole), job)
        latest: dict[str, str] = {}
        for log in sorted(logs, key=lambda each: -each.written_at):
            latest.setdefault(_series(log.path), log.path)
        return list(latest.values())[:_MOST_LOGS]

    def _shared(self, pattern: str) -> list[LogFile]:
        now = time.monotonic()
        if pattern not in self._matches or now >= self._matches[pattern][0]:
            logs = look_at(glob.glob(pattern, recursive=True))[:_MOST_SHARED_LOGS]
            # A small folder costs little to read, and can be read again soon.
            self._matches = {p: m for p, m in self._matches.items() if m[0] > now}
            self._matches[pattern] = now + min(_SHARED_FOR_SECONDS, len(logs) / 4), logs
            kept = {each.path for _, some in self._matches.values() for each in some}
            self._heads = {
                path: head
                for path, head in self._heads.items()
                if path in kept and len(head) == _HEAD_BYTES
            }
        return self._matches[pattern][1]

    def _own(self, run: str, logs: list[LogFile], job: str | None) -> list[LogFile]:
        """Pick the run's own from shared logs, so that another's failure is not taken for its."""
        name = os.path.basename(run)
        for word in filter(None, (job, name)):
            if named := [each for each in logs if _has_word(os.path.basename(each.path), word)]:
                return named
        place = os.fsencode(os.path.join(os.path.basename(os.path.dirname(run)), name))
        mention = re.compile(re.escape(place) + rb"(?![\w-]|\.\w)")
        if mentioning := [each for each in logs if mention.search(self._head(each.path))]:
            return mentioning
        others = _siblings(run) - {os.path.dirname(each.path) for each in logs}
        if not others:
            return logs
        stems = {os.path.splitext(os.path.basename(each.path))[0] for each in logs}
        anothers = any(_has_word(stem, os.path.basename(o)) for stem in stems for o in others)
        parent = os.path.dirname(place) + b"/"
        only_one = len(stems) == 1 and not any(parent in self._head(each.path) for each in logs)
        return logs if only_one and not anothers else []

    def _head(self, path: str) -> bytes:
        if path not in self._heads:
            self._heads[path] = bytes_or_empty(path, count=_HEAD_BYTES)
        return self._heads[path]


def _itself(run: str) -> list[str]:
    """Return the run's own path if the run is one file of output."""
    return [run] if _OUTPUT_NAME.fullmatch(os.path.basename(run)) else []


def _inside(run: str) -> list[str]:
    names = names_in(run)
    names += [
        f"{sub}/{name}" for sub in _SUBFOLDERS if sub in names for name in names_in(f"{run}/{sub}")
    ]
    names = [name for name in names if _OUTPUT_NAME.fullmatch(os.path.basename(name))]
    return [f"{run}/{name}" for name in names if not _OTHER_TASK.match(name)]


def _siblings(run: str) -> set[str]:
    """Return a few of the folders beside a run."""
    found = set()
    with suppress(OSError), os.scandir(os.path.dirname(run)) as entries:
        for entry in entries:
            if entry.is_dir() and entry.path != run and not entry.name.startswith("."):
                found.add(entry.path)
            if len(found) > _MOST_LOGS:
                break
    return found


def _has_word(text: str, word: str) -> bool:
    return word in text and bool(re.search(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])", text))


def _series(path: str) -> str:
    """Return the name that a log shares with other attempts', less its job id or date."""
    folder, name = os.path.split(path)
    return path if _PER_PROCESS.search(name) else f"{folder}/{re.sub('[0-9]+', '', name)}"
