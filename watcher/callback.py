"""Shows watcher a run between checkpoints: `Trainer(..., callbacks=[WatcherCallback()])`.

This file stands alone. Copy it beside a training script where watcher is not installed.
"""

from __future__ import annotations

import functools
import json
import logging
import math
import numbers
import os
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from transformers import TrainerCallback

LOG_FILE = "watcher_log.jsonl"
STOP_FILE = "_watcher-stop.json"
_LOOK_SECONDS = 1.0  # between looks for a stop request, and between memory readings
_SLOWEST_BEAT_SECONDS = 10.0
_LONGEST_TEXT = 200
# Folder under the cgroup mount, file with the limit, and the counters that are not page cache.
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem"))
_CGROUP_V2 = ("", "memory.max", ("anon", "shmem"))

_logger = logging.getLogger("watcher.callback")


def _harmless(method: Callable[..., None]) -> Callable[..., None]:
    """Nothing raises into training. Each kind of failure is logged once."""
    seen = set()

    @functools.wraps(method)
    def guarded(*args: Any, **kwargs: Any) -> None:
        try:
            method(*args, **kwargs)
        except Exception as error:
            if type(error) not in seen:
                seen.add(type(error))
                _logger.warning("WatcherCallback failed, and training goes on: %s", error)

    return guarded


class WatcherCallback(TrainerCallback):  # type: ignore[misc]
    """Appends progress to `watcher_log.jsonl`, and ends the run when watcher asks."""

    _launch: _Launch | None = None

    @_harmless
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._launch = None
        self._launch = _Launch(args, state)
        self._launch.begin(state)

    @_harmless
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._launch:
            self._launch.beat(state, "train")
            self._launch.consider_stopping(state, control)
            self._launch.announce_save(state, control)

    @_harmless
    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._launch:
            self._launch.consider_stopping(state, control)
            self._launch.announce_save(state, control)

    @_harmless
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self._launch and logs:
            self._launch.log(state, logs)
            if "loss" in logs:
                self._launch.stop_with_other_ranks(state, control)
                self._launch.announce_save(state, control)

    @_harmless
    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._launch:
            self._launch.beat(state, "eval")

    @_harmless
    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._launch:
            self._launch.consider_stopping(state, control)
            self._launch.announce_save(state, control)

    @_harmless
    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._launch:
            self._launch.end(state)


class _Launch:
    """One call of `train()`, on one rank. Only the main process touches files."""

    def __init__(self, args: Any, state: Any) -> None:
        self.folder = os.path.abspath(args.output_dir)
        self.is_main = state.is_world_process_zero
        self.rank, self.ranks, self.device = args.process_index, args.world_size, args.device
        self.name, self.started_at = _identify()
        self.origin = {"host": socket.gethostname(), "pid": os.getpid(), "launch": self.name}
        self.began_at = time.monotonic()
        self.next_beat = self.next_look = self.next_reading = 0.0
        self.phase = "train"
        self.memory: list[dict[str, Any]] = []
        self.logged_step = state.global_step
        self.maybe_torn = True
        self.stopping = self.ended = False

    def begin(self, state: Any) -> None:
        namespace = None
        with suppress(OSError):
            namespace = os.readlink("/proc/self/ns/pid")
        self.write(state, "start", started_at=self.started_at, pid_namespace=namespace)
        if self.ranks > 1:
            _store().set(f"watcher/rank/{self.rank}", self.name)

    def end(self, state: Any) -> None:
        self.ended = True
        self.write(state, "end")
        if self.stopping and self.is_main:
            with suppress(OSError):
                os.unlink(os.path.join(self.folder, STOP_FILE))

    def beat(self, state: Any, phase: str) -> None:
        """Every second at first, then less often, so that a long run's log stays small."""
        now = time.monotonic()
        if (now >= self.next_beat or phase != self.phase) and not self.ended:
            self.next_beat = now + min(_SLOWEST_BEAT_SECONDS, max(1, (now - self.began_at) / 100))
            self.write(state, "alive", phase=phase)
        self.phase = phase

    def announce_save(self, state: Any, control: Any) -> None:
        if control.should_save and not control.should_log and not control.should_evaluate:
            self.beat(state, "save")

    @_harmless
    def log(self, state: Any, logs: dict[str, Any]) -> None:
        if not self.is_main:
            return
        if time.monotonic() >= self.next_reading:
            self.next_reading = time.monotonic() + _LOOK_SECONDS
            self.memory = _read_memory(self.device, self.ranks)
        row = {str(key): _plain(value) for key, value in logs.items()}
        self.write(state, "log", logs=row, memory=self.memory)

    @_harmless
    def write(self, state: Any, event: str, **fields: Any) -> None:
        """Opens the file for each line: closing it wakes watcher, and deleting it is harmless."""
        if not self.is_main:
            return
        progress = {"step": int(state.global_step), "max_steps": int(state.max_steps)}
        record = {"v": 1, "event": event, "time": time.time(), **self.origin, **progress, **fields}
        line = json.dumps(record, separators=(",", ":")).encode() + b"\n"
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_NONBLOCK", 0)
        handle = os.open(os.path.join(self.folder, LOG_FILE), flags, 0o666)
        try:
            if self.maybe_torn and os.fstat(handle).st_size:
                os.lseek(handle, -1, os.SEEK_END)
                line = line if os.read(handle, 1) == b"\n" else b"\n" + line
            self.maybe_torn = True  # a full disk can cut this line short too
            self.maybe_torn = os.write(handle, line) < len(line)
        finally:
            os.close(handle)

    def consider_stopping(self, state: Any, control: Any) -> None:
        if self.ended:
            return
        gathers_next = control.should_log and state.global_step > self.logged_step
        # Once stopping, it stops again: the end of the epoch asks for another save.
        if self.stopping or (self.ranks == 1 and self.is_asked_to_stop(control)):
            self.stop(control)
        elif self.ranks > 1 and self.is_main and gathers_next and self.is_asked_to_stop(control):
            self.tell_other_ranks(state)

    def is_asked_to_stop(self, control: Any) -> bool:
        now = time.monotonic()
        if now < self.next_look and not control.should_save:
            return False
        self.next_look = now + _LOOK_SECONDS
        text = _read(os.path.join(self.folder, STOP_FILE))
        with suppress(ValueError, LookupError, TypeError):
            return bool(text and json.loads(text)["launch"] == self.name)
        return False

    @_harmless
    def tell_other_ranks(self, state: Any) -> None:
        """Leaves word just before Trainer gathers the loss, which every rank has to wait for.

        So all of them find it when they log this step, and no collective of ours can hang.
        """
        store, keys = _store(), [f"watcher/rank/{rank}" for rank in range(self.ranks)]
        if not store.check(keys):
            raise RuntimeError("it can stop the run only if every rank has the callback")
        launches = [store.get(key).decode() for key in keys]
        store.set("watcher/stop", json.dumps([state.global_step, launches]))
        store.get("watcher/stop")  # `set` alone does not wait for the store

    def stop_with_other_ranks(self, state: Any, control: Any) -> None:
        self.logged_step = state.global_step
        if self.ranks > 1 and not self.ended and _store().check(["watcher/stop"]):
            step, launches = json.loads(_store().get("watcher/stop"))
            if step == state.global_step and self.name in launches:
                self.stop(control)

    def stop(self, control: Any) -> None:
        control.should_training_stop = True
        control.should_save = False  # it would push a good checkpoint out of the rotation
        control.should_evaluate = False  # it can ask for a save
        if self.is_main and not self.stopping:
            request = _read(os.path.join(self.folder, STOP_FILE))
            _logger.warning("Stopping without a checkpoint, as watcher asked: %s", request)
        self.stopping = True


def _store() -> Any:
    """The key-value store through which the ranks found each other. It lives on the CPU."""
    return torch.distributed.distributed_c10d._get_default_store()


def _identify() -> tuple[str, float | None]:
    """A launch's name, and when the process started.

    The name ends with the boot id and start ticks, which tell a reused pid whatever the clock does.
    """
    name = uuid.uuid4().hex[:12]
    with suppress(LookupError, ValueError):
        ticks = int(_read("/proc/self/stat").rpartition(")")[2].split()[19])
        started_at = _counters("/proc/stat")["btime"] + ticks / os.sysconf("SC_CLK_TCK")
        return f"{name}.{_read('/proc/sys/kernel/random/boot_id')[:8]}.{ticks}", started_at
    return name, None


def _plain(value: Any) -> Any:
    """Strict JSON, or `None`. A tensor on a device is left unread: that would synchronise."""
    if isinstance(value, torch.Tensor):
        value = value.item() if value.device.type == "cpu" and value.numel() == 1 else None
    if isinstance(value, str):
        return value[:_LONGEST_TEXT]
    if isinstance(value, int):
        return value
    if not isinstance(value, (float, numbers.Real)):
        return None
    return float(value) if math.isfinite(value) else json.dumps(float(value))


def _read_memory(device: Any, ranks: int) -> list[dict[str, Any]]:
    """The fullest reading of each pool."""
    readers: dict[str, Callable[[], list[tuple[int, int]]]] = {
        "GPU memory": lambda: _accelerator_memory(device, ranks),
        "host RAM": _host_memory,
        "cgroup memory": _cgroup_memory,
    }
    pools = []
    for pool, read in readers.items():
        with suppress(Exception):  # also when there is no reading
            used, capacity = max(read(), key=lambda reading: reading[0] / reading[1])
            on_device = pool == "GPU memory"
            pools.append(
                {"pool": pool, "used": used, "capacity": capacity, "accelerator": on_device}
            )
    return pools


def _accelerator_memory(device: Any, ranks: int) -> list[tuple[int, int]]:
    """The allocator's own counters. Its cache is left out, since it gives that up when pressed."""
    backend = getattr(torch, device.type)
    if device.type == "cpu" or not backend.is_initialized():
        return []
    devices = [device] if ranks > 1 else range(backend.device_count())
    peaks = [(each, backend.max_memory_allocated(each)) for each in devices]
    return [
        (peak, backend.get_device_properties(each).total_memory) for each, peak in peaks if peak
    ]


def _host_memory() -> list[tuple[int, int]]:
    kibibytes = _counters("/proc/meminfo")
    total = kibibytes["MemTotal:"]
    return [((total - kibibytes["MemAvailable:"]) * 1024, total * 1024)]


def _cgroup_memory(root: str = "/") -> list[tuple[int, int]]:
    """Every limit on the way to the root: Slurm limits the job, not its tasks."""
    readings = []
    for line in _read(os.path.join(root, "proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, in_use = _CGROUP_V1 if controllers else _CGROUP_V2
        parts = [part for part in path.split("/") if part]
        for depth in range(len(parts) + 1):
            folder = os.path.join(root, "sys/fs/cgroup", mount, *parts[:depth])
            limit = _read(f"{folder}/{limit_file}").strip()
            if limit.isdecimal() and 0 < int(limit) < 2**60:  # v1 writes no limit as about 2**63
                counters = _counters(f"{folder}/memory.stat")
                readings.append((sum(counters.get(key, 0) for key in in_use), int(limit)))
    return readings


def _counters(path: str) -> dict[str, int]:
    lines = (line.split(maxsplit=2) for line in _read(path).splitlines())
    return {words[0]: int(words[1]) for words in lines if len(words) > 1 and words[1].isdecimal()}


def _read(path: str) -> str:
    with suppress(OSError):
        handle = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
        try:
            return os.fsdecode(os.read(handle, 1 << 18))
        finally:
            os.close(handle)
    return ""
