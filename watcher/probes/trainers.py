"""The processes on this host that train a run with no callback."""

import os
from collections.abc import Collection
from contextlib import suppress

from msgspec import Struct

from watcher.probes.host import Probes
from watcher.probes.procfs import ProcFs

_JOB_VARIABLE = b"SLURM_JOB_ID="


class Trainer(Struct, frozen=True):
    pid: int
    start_ticks: int
    outputs: tuple[str, ...]  # the files that it prints to
    slurm_job: str | None

    def is_alive(self) -> bool:
        stat = ProcFs().stat(self.pid)
        return stat is not None and stat.start_ticks == self.start_ticks and stat.state not in "ZX"


def find_trainers(probes: Probes, runs: Collection[str]) -> dict[str, list[Trainer]]:
    found: dict[str, list[Trainer]] = {run: [] for run in runs}
    for pid, run in probes.trainers(runs).items():
        if stat := ProcFs().stat(pid):
            outputs = (os.path.realpath(f"/proc/{pid}/fd/{number}") for number in (1, 2))
            files = tuple(filter(os.path.isfile, outputs))
            found[run].append(Trainer(pid, stat.start_ticks, files, _slurm_job(pid)))
    return found


def _slurm_job(pid: int) -> str | None:
    with suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
        for variable in file.read().split(b"\0"):
            if variable.startswith(_JOB_VARIABLE):
                return os.fsdecode(variable.removeprefix(_JOB_VARIABLE))
    return None
