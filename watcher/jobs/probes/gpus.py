"""GPU memory through NVIDIA's management library."""

import importlib
from contextlib import suppress
from types import ModuleType

from msgspec import Struct

from watcher.model.rows import Memory

_IN_USE = 0.5  # inside a container, some drivers list no process even for a full GPU


class Gpu(Struct, frozen=True):
    memory: Memory
    pids: frozenset[int]  # inside a container, these may be the host's numbers


class GpusUnavailableError(Exception):
    """The text says why, and what would fix it."""


class Gpus:
    def __init__(self) -> None:
        self._nvml: ModuleType | None = None
        self._installed = True

    def in_use(self) -> list[Gpu]:
        nvml = self._nvml or self._open()
        gpus, reason = [], "no GPU was found"
        try:
            count = nvml.nvmlDeviceGetCount()
        except nvml.NVMLError as error:
            count, reason = 0, str(error)
        for index in range(count):
            try:
                gpus.append(_read(nvml, index))
            except nvml.NVMLError as error:  # one lost or partitioned GPU must not hide the rest
                reason = str(error)
        if not gpus:
            self.close()
            raise GpusUnavailableError(f"GPU memory cannot be read on this host ({reason})")
        return [
            gpu
            for gpu in gpus
            if gpu.pids or gpu.memory.used > _IN_USE * (gpu.memory.capacity or 0)
        ]

    def close(self) -> None:
        """Close the library, which would keep an administrator from reloading the driver."""
        nvml, self._nvml = self._nvml, None
        if nvml:
            with suppress(nvml.NVMLError):
                nvml.nvmlShutdown()

    def _open(self) -> ModuleType:
        if self._installed:
            try:
                nvml = importlib.import_module("pynvml")
            except ImportError:
                self._installed = False
        if not self._installed:
            raise GpusUnavailableError("GPU memory is not probed: install training-watcher[gpu]")
        try:
            nvml.nvmlInit()
        except nvml.NVMLError as error:
            raise GpusUnavailableError(f"no NVIDIA GPU is visible on this host ({error})") from None
        self._nvml = nvml
        return nvml


def _read(nvml: ModuleType, index: int) -> Gpu:
    handle = nvml.nvmlDeviceGetHandleByIndex(index)
    memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    try:
        pids = frozenset(each.pid for each in nvml.nvmlDeviceGetComputeRunningProcesses(handle))
    except nvml.NVMLError:
        pids = frozenset()
    return Gpu(Memory(f"GPU {index} memory", memory.used, memory.total, with_cache=True), pids)
