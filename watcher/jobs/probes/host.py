"""What the daemon's own host can tell about runs: their processes and memory."""

import os
import socket
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from functools import cache

from msgspec import Struct

from watcher.jobs.probes.gpus import Gpu, Gpus, GpusUnavailableError
from watcher.jobs.probes.procfs import ProcFs
from watcher.jobs.probes.trainers import recognise
from watcher.model.rows import Memory
from watcher.model.snapshot import Process

_PATIENCE_SECONDS = 1.0
_SEARCH_EVERY_SECONDS = 60.0
_START_SLACK_SECONDS = 2.0  # the kernel gives the boot time in whole seconds
_RANK_OPTIONS = ("--local_rank=", "--local-rank=")


class Readings(Struct, frozen=True):
    by_run: dict[str, tuple[Memory, ...]] = {}
    host: tuple[Memory, ...] = ()  # bears on training here, but on no run for certain
    blind: str | None = None  # why GPU memory is missing, and what would fix it


class Probes:
    def __init__(self) -> None:
        self._procfs = ProcFs()
        self._gpus = Gpus()
        self._host = socket.gethostname()
        self._namespace = self._procfs.pid_namespace()
        self._boot = self._procfs.boot_id()[:8]
        self._reading: Future[Readings] | None = None
        self._recognised: dict[int, tuple[str, int]] = {}  # pid: run, start ticks
        self._searched_for: set[str] = set()
        self._searched_at = 0.0

    def is_alive(self, process: Process) -> bool | None:
        """Return whether the process is still there, or `None` where this host cannot tell."""
        if process.host != self._host or process.pid_namespace not in (None, self._namespace):
            return None
        if not 0 < process.pid < 2**31:
            return None
        boot, ticks = _birth(process.launch)
        if boot not in (None, self._boot):  # a reboot, or another machine with the same name
            return False if (process.started_at or 0) < self._procfs.booted_at() else None
        stat = self._procfs.stat(process.pid)
        if stat is None:
            return None if _exists(process.pid) else False
        if stat.state in "ZX":
            return False
        if ticks is not None:
            return ticks == str(stat.start_ticks)
        started_at = self._procfs.booted_at() + stat.start_ticks / os.sysconf("SC_CLK_TCK")
        return abs(started_at - (process.started_at or started_at)) <= _START_SLACK_SECONDS

    def read(self, runs: Mapping[str, Process | None]) -> Readings:
        """Read the runs' memory, waiting a second at most: a failing GPU can block for ever."""
        if self._reading is None or self._reading.done():
            self._reading = Future()
            arguments = (dict(runs), self._reading)
            threading.Thread(target=self._fill, args=arguments, name="probes", daemon=True).start()
            try:
                return self._reading.result(_PATIENCE_SECONDS)
            except TimeoutError:
                pass
        return Readings(blind="the GPU driver or /proc is not answering on this host")

    def _fill(self, runs: dict[str, Process | None], reading: Future[Readings]) -> None:
        try:
            reading.set_result(self._read(runs))
        except Exception as error:
            reading.set_exception(error)

    def _read(self, runs: dict[str, Process | None]) -> Readings:
        here = {run: each for run, each in runs.items() if not each or each.host == self._host}
        if not here:
            self._gpus.close()
            return Readings()
        try:
            gpus, blind = self._gpus.in_use(), None
        except GpusUnavailableError as error:
            gpus, blind = [], str(error)
        on_gpu = {pid for gpu in gpus for pid in gpu.pids}

        alive = {run: self.is_alive(each) for run, each in here.items() if each}
        owners = {each.pid: run for run, each in here.items() if each and alive[run]}
        owners |= self._other_ranks(owners, on_gpu)
        owners = self._recognise(here.keys() - alive.keys(), on_gpu) | owners
        by_run = self._attribute(owners, gpus)

        attributed = {memory for pools in by_run.values() for memory in pools}
        # A run whose process was not found may be using any GPU. One that was found may still be
        # using a GPU whose processes go by other numbers, as happens inside a container.
        unplaced = any(run not in by_run and alive.get(run) is not False for run in here)
        host = [
            gpu.memory
            for gpu in gpus
            if gpu.memory not in attributed
            and (unplaced or (owners and not any(map(self._procfs.stat, gpu.pids))))
        ]
        logged = any(alive.values())  # the callback logs it, and one fault is one message
        if (owners or host) and not logged:
            host.append(self._procfs.host_memory())
        return Readings({run: pools for run, pools in by_run.items() if pools}, tuple(host), blind)

    def _attribute(self, owners: dict[int, str], gpus: list[Gpu]) -> dict[str, tuple[Memory, ...]]:
        pids: dict[str, list[int]] = {}
        for pid, run in owners.items():
            pids.setdefault(run, []).append(pid)
        cgroup_memory = cache(self._procfs.cgroup_memory)
        by_run = {}
        for run, own in pids.items():
            pools = [gpu.memory for gpu in gpus if not gpu.pids.isdisjoint(own)]
            limited = cgroup_memory(self._procfs.cgroups(own[0]))
            by_run[run] = (*pools, limited) if limited else tuple(pools)
        return by_run

    def _other_ranks(self, owners: dict[int, str], on_gpu: set[int]) -> dict[int, str]:
        """Find the GPU processes started by a run's process, or beside it with its command line."""
        strangers = on_gpu - owners.keys()
        if not strangers:
            return {}
        families = {self._family(pid): run for pid, run in owners.items()}
        found = {}
        for pid in strangers:
            family = self._family(pid)
            if family and (run := owners.get(family[0]) or families.get(family)):
                found[pid] = run
        return found

    def _family(self, pid: int) -> tuple[int, tuple[str, ...]] | None:
        stat = self._procfs.stat(pid)
        words = (word for word in self._procfs.arguments(pid) if not word.startswith(_RANK_OPTIONS))
        return (stat.parent, tuple(words)) if stat else None

    def _recognise(self, runs: set[str], on_gpu: set[int]) -> dict[int, str]:
        """Find the processes of runs that have no callback to name them."""
        now = time.monotonic()
        due = now - self._searched_at > _SEARCH_EVERY_SECONDS
        if runs and (due or not runs <= self._searched_for):
            self._searched_for, self._searched_at = runs, now
            self._recognised = recognise(self._procfs, runs, on_gpu)
        return {
            pid: run
            for pid, (run, ticks) in self._recognised.items()
            if run in runs and (stat := self._procfs.stat(pid)) and stat.start_ticks == ticks
        }


def _birth(launch: str) -> tuple[str | None, str | None]:
    """Return the boot id and the start ticks, with which the callback ends a launch's name."""
    parts = launch.split(".")
    return (parts[1], parts[2]) if len(parts) == 3 else (None, None)


def _exists(pid: int) -> bool:
    """Return whether the process exists, even if /proc hides it. Signal 0 only asks."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
