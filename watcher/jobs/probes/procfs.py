"""What Linux tells about processes and memory. A file that cannot be read gives no reading."""

import os
from contextlib import suppress

from msgspec import Struct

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
    def __init__(self, root: str = "/") -> None:
        self._proc = os.path.join(root, "proc")
        self._cgroups = os.path.join(root, "sys/fs/cgroup")

    def pids(self) -> list[int]:
        return [int(name) for name in _list(self._proc) if name.isdecimal()]

    def pid_namespace(self) -> str | None:
        return _link(f"{self._proc}/self/ns/pid")

    def boot_id(self) -> str:
        return _read(f"{self._proc}/sys/kernel/random/boot_id").strip()

    def booted_at(self) -> float:
        return _counters(f"{self._proc}/stat").get("btime", 0)

    def stat(self, pid: int) -> Stat | None:
        fields = _read(f"{self._proc}/{pid}/stat").rpartition(")")[2].split()
        return Stat(fields[0], int(fields[1]), int(fields[19])) if len(fields) > 19 else None

    def arguments(self, pid: int) -> list[str]:
        return _read(f"{self._proc}/{pid}/cmdline").rstrip("\0").split("\0")

    def variable(self, pid: int, name: str) -> str | None:
        pairs = (each.partition("=") for each in _read(f"{self._proc}/{pid}/environ").split("\0"))
        return next((value for key, _, value in pairs if key == name), None)

    def working_folder(self, pid: int) -> str | None:
        return _link(f"{self._proc}/{pid}/cwd")

    def open_files(self, pid: int) -> list[str]:
        folder = f"{self._proc}/{pid}/fd"
        return [path for name in _list(folder) if (path := _link(f"{folder}/{name}"))]

    def has_loaded_torch(self, pid: int) -> bool:
        return "/libtorch" in _read(f"{self._proc}/{pid}/maps")

    def host_memory(self) -> Memory | None:
        kibibytes = _counters(f"{self._proc}/meminfo")
        total, available = kibibytes.get("MemTotal:"), kibibytes.get("MemAvailable:")
        if not total or available is None:
            return None
        return Memory("host RAM", (total - available) * 1024, total * 1024, accelerator=False)

    def cgroups(self, pid: int) -> str:
        """Opaque; the same for processes that share their limits."""
        return _read(f"{self._proc}/{pid}/cgroup")

    def cgroup_memory(self, cgroups: str) -> Memory | None:
        """The fullest limit on the way to the root: Slurm limits the job, not its tasks."""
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


def _list(folder: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []


def _link(path: str) -> str | None:
    with suppress(OSError):
        return os.readlink(path)
    return None


def _counters(path: str) -> dict[str, int]:
    lines = (line.split(maxsplit=2) for line in _read(path).splitlines())
    return {words[0]: int(words[1]) for words in lines if len(words) > 1 and words[1].isdecimal()}
