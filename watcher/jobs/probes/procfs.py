"""What Linux tells about processes and memory. A file that cannot be read gives no reading."""

import os
from contextlib import suppress

import psutil
from msgspec import Struct

from watcher.files.content import names_in
from watcher.model.rows import Memory

# Folder under the cgroup mount, file with the limit, and the counters that are not page cache.
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem"))
_CGROUP_V2 = ("", "memory.max", ("anon", "shmem"))
_NO_LIMIT = 2**60  # cgroup v1 writes a number near 2**63


class Stat(Struct, frozen=True):
    state: str
    parent: int
    start_ticks: int  # since boot, so no change of the clock moves it


class ProcFs:
    """Asks psutil, and reads for itself only what psutil lacks or gets too dearly."""

    def __init__(self) -> None:
        self._proc = psutil.PROCFS_PATH
        self._cgroups = os.path.join(os.path.dirname(self._proc), "sys/fs/cgroup")

    def pids(self) -> list[int]:
        return psutil.pids()

    def pid_namespace(self) -> str | None:
        return _link(f"{self._proc}/self/ns/pid")

    def boot_id(self) -> str:
        return _read(f"{self._proc}/sys/kernel/random/boot_id").strip()

    def booted_at(self) -> float:
        return psutil.boot_time()

    def stat(self, pid: int) -> Stat | None:
        fields = _read(f"{self._proc}/{pid}/stat").rpartition(")")[2].split()
        return Stat(fields[0], int(fields[1]), int(fields[19])) if len(fields) > 19 else None

    def arguments(self, pid: int) -> list[str]:
        with suppress(psutil.Error, OSError):
            return psutil.Process(pid).cmdline()
        return []

    def variable(self, pid: int, name: str) -> str | None:
        with suppress(psutil.Error, OSError):
            return psutil.Process(pid).environ().get(name)
        return None

    def working_folder(self, pid: int) -> str | None:
        with suppress(psutil.Error, OSError):
            return psutil.Process(pid).cwd()
        return None

    def open_files(self, pid: int) -> list[str]:
        """List them without the `stat` that psutil makes of each, which a dead mount blocks."""
        folder = f"{self._proc}/{pid}/fd"
        return [path for name in names_in(folder) if (path := _link(f"{folder}/{name}"))]

    def has_loaded_torch(self, pid: int) -> bool:
        return "/libtorch" in _read(f"{self._proc}/{pid}/maps")

    def host_memory(self) -> Memory:
        ram = psutil.virtual_memory()
        return Memory("host RAM", ram.total - ram.available, ram.total, accelerator=False)

    def cgroups(self, pid: int) -> str:
        """Return the process's cgroups, which are the same for all that share its limits."""
        return _read(f"{self._proc}/{pid}/cgroup")

    def cgroup_memory(self, cgroups: str) -> Memory | None:
        """Return the fullest limit on the way to the root: Slurm limits a job, not its tasks."""
        readings = []
        for line in cgroups.splitlines():
            controllers, _, path = line.partition(":")[2].partition(":")
            if controllers and "memory" not in controllers.split(","):
                continue
            mount, limit_file, in_use = _CGROUP_V1 if controllers else _CGROUP_V2
            parts = [part for part in path.split("/") if part]
            if ".." in parts:  # outside this cgroup namespace
                continue
            for depth in range(len(parts) + 1):
                folder = os.path.join(self._cgroups, mount, *parts[:depth])
                limit = _read(f"{folder}/{limit_file}").strip()
                if limit.isdecimal() and 0 < int(limit) < _NO_LIMIT:
                    counters = _counters(f"{folder}/memory.stat")
                    if in_use[0] in counters:
                        readings.append((sum(counters.get(key, 0) for key in in_use), int(limit)))
        if not readings:
            return None
        used, capacity = max(readings, key=lambda reading: reading[0] / reading[1])
        return Memory("cgroup memory", used, capacity, accelerator=False)


def _read(path: str) -> str:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.readall())
    return ""


def _link(path: str) -> str | None:
    with suppress(OSError):
        return os.readlink(path)
    return None


def _counters(path: str) -> dict[str, int]:
    lines = (line.split(maxsplit=2) for line in _read(path).splitlines())
    return {words[0]: int(words[1]) for words in lines if len(words) > 1 and words[1].isdecimal()}
