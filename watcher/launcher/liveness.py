"""Tells a job that is busy between two steps from one that hangs.

Output, data read, a stack that moves and being paused each show that a job is not hung. Using the
CPU does not, since a wait in NCCL spins too. It only buys time, because one long call into a C
library looks just the same from outside.
"""

import glob
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from typing import NamedTuple

import psutil

from watcher.jobs.output.stacks import waits_for_others
from watcher.launcher.job import Job
from watcher.model.snapshot import STACKS_FOLDER

_PATIENCE_WHEN_BUSY = 5  # times the usual wait
_QUICKEST_LOOK, _SLOWEST_LOOK = 1.0, 20.0
_LONGEST_TURN = 5.0  # between two calls of `look`
_BUSY_SHARE = 0.1  # of one core; the threads that only keep watch use less
_BULK_RATE = 100_000  # bytes a second; those threads also read less


class LifeSign(Enum):
    STEP = "it took a step"
    PAUSED = "it is paused"
    OUTPUT = "it is printing"
    STACK = "its code is moving on"
    DATA = "it is reading or writing data"
    STARTING = "it is busy, and has yet to take its first step"
    SUBPROCESS = "a program that it started is working"


class _Usage(NamedTuple):
    """What one process has used so far."""

    main_bytes: int = 0  # read or written by its main thread
    all_bytes: int = 0
    cpu: float = 0.0


class Liveness:
    def __init__(
        self, job: Job, has_printed: Callable[[], bool], clock: Callable[[], float] = time.monotonic
    ) -> None:
        """Follow one launch. `has_printed` says whether there was output since its last call."""
        self.sign: LifeSign | None = None  # the latest
        self._job, self._has_printed, self._clock = job, has_printed, clock
        self._alive_at = self._busy_at = self._looked_at = self._stepped_at = clock()
        self._called_at = self._alive_at
        self._step: int | None = None
        self._usage: dict[psutil.Process, _Usage] = {}
        self._stack_marks: list[int] = []

    def look(
        self, *, step: int | None, has_stepped: bool, pids: Sequence[int], run: str | None
    ) -> None:
        """Look for signs of life. Call it often: it does nothing until a look is due.

        `pids` are the processes that are known to train, and `run` is their output folder.
        """
        now = self._clock()
        if now - self._called_at > _LONGEST_TURN:  # Ctrl-Z held the job up along with watcher
            self._note(LifeSign.PAUSED, now)
        self._called_at = now
        if step != self._step:
            self._step, self._stepped_at = step, now
            self._note(LifeSign.STEP, now)
        seconds = now - self._looked_at
        pause = min(max(_QUICKEST_LOOK, (now - self._stepped_at) / 20), _SLOWEST_LOOK)
        if seconds < pause or now - self._stepped_at < _QUICKEST_LOOK:
            return
        self._looked_at = now
        if self._has_printed():
            self._note(LifeSign.OUTPUT, now)
        if run and (marks := _stack_marks(run)) != self._stack_marks:
            self._stack_marks = marks
            self._note(LifeSign.STACK, now)
        for sign in self._signs_in_processes(pids, run, seconds):
            if sign:
                self._note(sign, now)
            elif has_stepped:
                self._busy_at = now
            else:  # loading and compiling take any time
                self._note(LifeSign.STARTING, now)

    @property
    def lifeless_for(self) -> float:
        """The seconds for which the looks so far have found no sign of life."""
        return self._looked_at - self._alive_at

    def is_hung(self, after: float) -> bool:
        """Return whether the looks so far have found no sign of life for this many seconds."""
        lifeless, idle = self.lifeless_for, self._looked_at - self._busy_at
        return lifeless > after and (idle > after or lifeless > _PATIENCE_WHEN_BUSY * after)

    def _note(self, sign: LifeSign, now: float) -> None:
        self.sign, self._alive_at = sign, now

    def _signs_in_processes(
        self, pids: Sequence[int], run: str | None, seconds: float
    ) -> Iterator[LifeSign | None]:
        """Yield each sign, and None for a process that is only busy."""
        everyone = self._job.processes()
        if any(map(_is_paused, everyone)):
            yield LifeSign.PAUSED
        ranks = _ranks(everyone, pids)
        working = _with_descendants(ranks, everyone) if ranks else everyone
        before, self._usage = self._usage, {each: _usage(each) for each in working}
        for process, usage in self._usage.items():
            earlier = before.get(process, _Usage())
            is_bulk = usage.all_bytes - earlier.all_bytes > _BULK_RATE * seconds
            if is_bulk or usage.main_bytes != earlier.main_bytes:
                yield LifeSign.DATA
            is_busy = usage.cpu - earlier.cpu > _BUSY_SHARE * seconds
            if is_busy and ranks and process not in ranks:  # it cannot be waiting in NCCL
                yield LifeSign.SUBPROCESS
            elif is_busy and not (run and _waits_for_others(process, run)):
                yield None


def _stack_marks(run: str) -> list[int]:
    """Return the times of the files that the callback touches while a rank's stack moves."""
    marks = []
    for path in sorted(glob.glob(os.path.join(glob.escape(run), STACKS_FOLDER, "*.moving"))):
        with suppress(OSError):
            marks.append(os.stat(path).st_mtime_ns)
    return marks


def _ranks(everyone: Sequence[psutil.Process], pids: Sequence[int]) -> list[psutil.Process]:
    """Return the given processes and their siblings, which torchrun starts with one program."""
    kinds = {}
    for each in everyone:
        with suppress(psutil.Error):
            kinds[each] = each.ppid(), each.name()
    training = {kind for each, kind in kinds.items() if each.pid in pids}
    return [each for each, kind in kinds.items() if kind in training]


def _with_descendants(
    ranks: Sequence[psutil.Process], everyone: Sequence[psutil.Process]
) -> list[psutil.Process]:
    found = set(ranks)
    for each in ranks:
        with suppress(psutil.Error):
            found.update(each.children(recursive=True))
    return [each for each in everyone if each in found]


def _is_paused(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def _waits_for_others(process: psutil.Process, run: str) -> bool:
    with suppress(psutil.Error, ValueError):
        return waits_for_others(run, int(process.environ().get("RANK", 0)))
    return False


def _usage(process: psutil.Process) -> _Usage:
    with suppress(psutil.Error):
        times, folder = process.cpu_times(), f"/proc/{process.pid}"
        main_thread = f"{folder}/task/{process.pid}"
        return _Usage(_bytes_moved(main_thread), _bytes_moved(folder), times.user + times.system)
    return _Usage()


def _bytes_moved(folder: str) -> int:
    """Return the bytes read and written. psutil has this for a process, but not a thread."""
    with suppress(OSError), open(f"{folder}/io", encoding="ascii") as file:
        return sum(int(line.split()[1]) for line in file if line.startswith(("rchar", "wchar")))
    return 0
