"""The processes on this host that train a run with no callback."""

import os
import threading
import time
from collections.abc import Collection, Container, Iterator
from itertools import pairwise
from pathlib import PurePath

from msgspec import Struct

from watcher.jobs.probes.procfs import ProcFs

_OUTPUT_OPTIONS = ("--output_dir", "--output-dir")
_PATIENCE_SECONDS = 1.0
_SEARCH_SPACING = 300  # searching /proc takes at most 0.3% of a core


class TrainingProcess(Struct, frozen=True):
    pid: int
    start_ticks: int
    outputs: tuple[str, ...]  # the files that it prints to
    slurm_job: str | None

    def is_alive(self) -> bool:
        stat = ProcFs().stat(self.pid)
        return stat is not None and stat.start_ticks == self.start_ticks and stat.state not in "ZX"


class TrainerSearch:
    """Calls `trainers_of` in a thread: it can block, and no scan may wait for that."""

    def __init__(self) -> None:
        self.found: dict[str, list[TrainingProcess]] = {}  # by the latest search, until taken out
        self._thread: threading.Thread | None = None
        self._not_before = 0.0

    def begin(self, runs: Collection[str]) -> bool:
        """Start a search, unless the last was too recent. Return whether it did."""
        if time.monotonic() < self._not_before or (self._thread and self._thread.is_alive()):
            return False
        self._thread = threading.Thread(target=self._search, args=(runs,), daemon=True)
        self._thread.start()
        self._thread.join(_PATIENCE_SECONDS)
        return True

    def _search(self, runs: Collection[str]) -> None:
        began = time.thread_time()
        self.found = trainers_of(runs)
        self._not_before = time.monotonic() + _SEARCH_SPACING * (time.thread_time() - began)


def trainers_of(runs: Collection[str]) -> dict[str, list[TrainingProcess]]:
    """Return, for each run, the processes whose arguments show that they train it."""
    procfs = ProcFs()
    found: dict[str, list[TrainingProcess]] = {run: [] for run in runs}
    for pid, (run, ticks) in recognise(procfs, runs).items():
        outputs = (os.path.realpath(f"/proc/{pid}/fd/{number}") for number in (1, 2))
        files = tuple(filter(os.path.isfile, outputs))
        found[run].append(TrainingProcess(pid, ticks, files, procfs.variable(pid, "SLURM_JOB_ID")))
    return found


def recognise(
    procfs: ProcFs, runs: Container[str], on_gpu: Container[int] = ()
) -> dict[int, tuple[str, int]]:
    """Return each process that trains one of the runs, with that run and its own start ticks."""
    return {
        pid: (run, stat.start_ticks)
        for pid in procfs.pids()
        if (run := _trained_by(procfs, pid, runs, on_gpu=pid in on_gpu))
        and (stat := procfs.stat(pid))
    }


def _trained_by(procfs: ProcFs, pid: int, runs: Container[str], *, on_gpu: bool) -> str | None:
    named = next((folder for folder in _output_folders(procfs, pid) if folder in runs), None)
    # `srun` and `ssh` carry the same arguments on a machine that trains nothing.
    if named and (on_gpu or procfs.has_loaded_torch(pid)):
        return named
    for path in map(PurePath, procfs.open_files(pid) if on_gpu else ()):
        if ".tfevents." in path.name:
            return next((folder for folder in map(str, path.parents) if folder in runs), None)
    return None


def _output_folders(procfs: ProcFs, pid: int) -> Iterator[str]:
    for word, following in pairwise([*procfs.arguments(pid), ""]):
        option, _, value = word.partition("=")
        if option in _OUTPUT_OPTIONS and (value or following):
            path = os.path.join(procfs.working_folder(pid) or "", value or following)
            if os.path.isabs(path):
                yield os.path.normpath(path)
                yield os.path.realpath(path)
