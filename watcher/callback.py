"""Shows watcher a run between checkpoints: `Trainer(..., callbacks=[WatcherCallback()])`.

This file stands alone. Copy it beside a training script where watcher is not installed.
It must keep running on Python 3.9, transformers 4 and torch 2.1.
"""

from __future__ import annotations

import atexit
import faulthandler
import functools
import json
import logging
import math
import numbers
import os
import re
import signal
import socket
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

try:
    from transformers import TrainerCallback
except ImportError:  # `watcher run` also follows Lightning with this file
    TrainerCallback = object

LOG_FILE = "_watcher_log.jsonl"
STOP_FILE = "_watcher-stop.json"
STACKS_FOLDER = "_watcher-stacks"
_LOOK_SECONDS = 1.0  # between looks for a stop request, and between memory readings
_SLOWEST_BEAT_SECONDS = 10.0
_LONGEST_TEXT = 200
_LONGEST_ERROR = 1000
_CHAINED_ERRORS = 4
_FIRST_DUMP_SECONDS = 2.0  # without a step, or twice as long as the last one took
_SLOWEST_DUMP_SECONDS = 60.0  # a fresh dump shows another host that the process lives
_GIL_SECONDS = 4.0
_RETRY_SECONDS = 10.0  # for a script that caught an error to call train() again
_STANDARD_LIBRARY = re.compile(re.escape(os.path.dirname(os.__file__)) + "(?!.*-packages)|<frozen")
# Folder under the cgroup mount, file with the limit, and the counters that are not page cache.
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem"))
_CGROUP_V2 = ("", "memory.max", ("anon", "shmem"))

_logger = logging.getLogger("watcher.callback")


def _harmless(method: Callable[..., None]) -> Callable[..., None]:
    """Keeps a method from raising into training, and logs each kind of failure once."""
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
    """Appends progress to `_watcher_log.jsonl`, and ends the run when watcher asks."""

    folder: str | None = None  # to write to, if not `output_dir`
    _launch: _Launch | None = None

    @property
    def was_stopped(self) -> bool:
        """Whether the last training ended because watcher asked."""
        return bool(self._launch and self._launch.stopping)

    @_harmless
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        earlier, self._launch = self._launch, None
        folder = os.path.abspath(self.folder or args.output_dir)
        if earlier:  # train() may have raised
            earlier.make_way(folder)
        if _Launch.unfinished:
            _Launch.unfinished.make_way(folder)
        self._launch = _Launch(folder, args, state)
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
    def on_train_end(
        self, args: Any, state: Any, control: Any, model: Any = None, **_: Any
    ) -> None:
        if self._launch:
            self._launch.end(state, model)

    @_harmless
    def on_train_error(self, error: BaseException, *, on_purpose: bool) -> None:
        """Takes an exception that leaves `train()`. `watcher run` calls it; Trainer does not."""
        launch = self._launch
        if launch and not launch.ended and on_purpose:
            launch.end(launch.state)
        elif launch and not launch.ended:
            launch.hold_error(error)


class _Launch:
    """One call of `train()`, on one rank. Other ranks write only their failures and stacks."""

    unfinished: _Launch | None = None  # the last that raised, until another begins

    def __init__(self, folder: str, args: Any, state: Any) -> None:
        self.folder = folder
        self.is_main = state.is_world_process_zero
        self.framework = getattr(args, "framework", "trainer")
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
        self.stacks = _Stacks(os.path.join(self.folder, STACKS_FOLDER, str(self.rank)))
        self.state = state
        self.earlier_hook = sys.excepthook
        self.failed, self.failure_lock = False, threading.Lock()
        self.error: dict[str, Any] | None = None  # that left train(), and is not yet recorded
        self.raised_at = 0.0
        self.older_error = id(getattr(sys, "last_value", None))

    def begin(self, state: Any) -> None:
        namespace = None
        with suppress(OSError):
            namespace = os.readlink("/proc/self/ns/pid")
        restarts = os.environ.get("SLURM_RESTART_COUNT", "")
        os.makedirs(self.folder, exist_ok=True)
        self.stacks.start()
        threading.Thread(target=self.watch, name="watcher-stacks", daemon=True).start()
        self.write(
            state,
            "start",
            framework=self.framework,
            started_at=self.started_at,
            pid_namespace=namespace,
            ranks=self.ranks,
            output=_output_file(),
            slurm_job=os.environ.get("SLURM_JOB_ID"),
            slurm_restarts=int(restarts) if restarts.isdecimal() else 0,
        )
        sys.excepthook = self.on_uncaught
        atexit.register(self.on_exit)
        if self.ranks > 1:
            _store().set(f"watcher/rank/{self.rank}", self.name)
            _raise_flag(f"watcher/has/{self.rank}")

    @_harmless
    def watch(self) -> None:
        """Runs in a thread of its own, from the start of training to its end or failure."""
        while not (self.ended or self.failed):
            time.sleep(_LOOK_SECONDS)
            self.stacks.look()
            shown = getattr(sys, "last_value", None)  # by a notebook or a prompt, which lives on
            if shown is not None and id(shown) != self.older_error and _left_training(shown):
                self.record_failure(shown)
            elif self.error and time.monotonic() > self.raised_at + _RETRY_SECONDS:
                self.record_failure(None)
            del shown  # its traceback holds the model

    def hold_error(self, error: BaseException) -> None:
        """Keeps the error back for a while, since the script may catch it and try again."""
        self.raised_at, self.error = time.monotonic(), _describe(error)
        _Launch.unfinished = self

    def make_way(self, folder: str) -> None:
        """Closes this training, since another begins in `folder`."""
        if self.error and folder != self.folder:
            self.record_failure(None)
        _Launch.unfinished = None
        self.close()

    def on_uncaught(self, kind: Any, error: Any, trace: Any) -> None:
        self.record_failure(error)
        self.earlier_hook(kind, error, trace)

    def on_exit(self) -> None:
        """Records the failure where Hydra or click caught it, or another hook replaced ours."""
        self.record_failure(getattr(sys, "last_value", None))
        self.stacks.stop()

    @_harmless
    def record_failure(self, error: BaseException | None) -> None:
        if os.getpid() != self.origin["pid"]:
            return
        with self.failure_lock:
            if not (self.ended or self.failed):
                self.write(self.state, "failure", rank=self.rank, **self.error or _describe(error))
                self.failed, _Launch.unfinished = True, self
                self.stacks.stop()

    def close(self) -> None:
        if self.ended:
            return
        self.ended = True
        atexit.unregister(self.on_exit)
        if sys.excepthook == self.on_uncaught:
            sys.excepthook = self.earlier_hook
        self.stacks.stop()
        self.stacks.remove()

    def end(self, state: Any, model: Any = None) -> None:
        ruined = None
        with suppress(Exception):  # a kind of tensor that cannot be read so
            ruined = _weight_with_nan(model) if self.is_main and model is not None else None
        self.write(state, "end", **{"nan_weight": ruined} if ruined else {})
        self.close()
        if self.stopping and self.is_main:
            with suppress(OSError):
                os.unlink(os.path.join(self.folder, STOP_FILE))

    def beat(self, state: Any, phase: str) -> None:
        """Logs progress every second at first, then less often, so that the log stays small."""
        now = time.monotonic()
        self.stacks.note_progress(now)
        if (now >= self.next_beat or phase != self.phase) and not (self.ended or self.failed):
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
        """Appends one line. It opens the file each time: closing it wakes watcher."""
        if not self.is_main and event != "failure":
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
        store, ranks = _store(), range(self.ranks)
        if not all(_is_raised(f"watcher/has/{rank}") for rank in ranks):
            raise RuntimeError("it can stop the run only if every rank has the callback")
        launches = [store.get(f"watcher/rank/{rank}").decode() for rank in ranks]
        store.set("watcher/stop", json.dumps([state.global_step, launches]))
        _raise_flag("watcher/stopping")

    def stop_with_other_ranks(self, state: Any, control: Any) -> None:
        self.logged_step = state.global_step
        if self.ranks > 1 and not self.ended and _is_raised("watcher/stopping"):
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


class _Stacks:
    """Writes every thread's stack to `RANK.stuck` while no step comes, `RANK.sigterm` on SIGTERM.

    It touches `RANK.moving` whenever the training thread gets further without a step.

    faulthandler's timer reads frames without the GIL, which can crash a thread that is running
    Python. So a Python thread writes the stacks, and keeps putting that timer off: it fires only
    when a call holds the GIL, and then no frame moves.
    """

    latest: _Stacks | None = None  # a process has one timer and one SIGTERM handler

    def __init__(self, stem: str) -> None:
        self.paths = [f"{stem}.stuck", f"{stem}.sigterm", f"{stem}.moving"]
        self.files: list[int] = []
        self.progress = (time.monotonic(), 0.0)  # when, and after how long a wait
        self.gil_patience = _GIL_SECONDS
        self.lock = threading.RLock()
        self.movement = _Movement()
        self.looked_at, self.dump_after = time.monotonic(), 0.0
        self.dumped_for: float | None = None  # the last progress, when the stacks were written

    def note_progress(self, now: float) -> None:
        self.progress = (now, now - self.progress[0])

    @_harmless
    def start(self) -> None:
        if os.environ.get("WATCHER_STACKS") == "0" or not hasattr(faulthandler, "register"):
            return
        if _Stacks.latest:
            _Stacks.latest.stop()
        else:
            os.register_at_fork(
                before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child
            )
        _Stacks.latest = self
        os.makedirs(os.path.dirname(self.paths[0]), exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND | os.O_NONBLOCK
        self.files = [os.open(path, flags, 0o666) for path in self.paths[:2]]
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # the signal still kills at once
            faulthandler.register(signal.SIGTERM, self.files[1], all_threads=False, chain=True)

    @_harmless
    def look(self) -> None:
        """Brings the files up to date. It is called every second, from another thread."""
        now, (moved_at, gap) = time.monotonic(), self.progress
        held, self.looked_at = now - self.looked_at, now
        if self.dumped_for is None:
            self.dump_after = max(_FIRST_DUMP_SECONDS, 2 * gap)
        with self.lock, suppress(OSError):
            if not self.files:
                return
            if held >= self.gil_patience or self.dumped_for not in (None, moved_at):
                self.gil_patience = max(self.gil_patience, 2 * held)  # that was no hang
                self.dumped_for = None
                self.movement.forget()
                os.ftruncate(self.files[0], 0)
            elif now - moved_at >= self.dump_after:
                self.dumped_for, waited = moved_at, now - moved_at
                self.dump_after = waited + min(waited, _SLOWEST_DUMP_SECONDS)
                os.ftruncate(self.files[0], 0)
                faulthandler.dump_traceback(self.files[0])
                os.fsync(self.files[0])  # for readers on other hosts
            if now - moved_at >= _FIRST_DUMP_SECONDS and self.movement.has_moved():
                with open(self.paths[2], "w", encoding="ascii") as file:
                    file.write(f"{time.time()}\n")
        self.arm()

    def arm(self) -> None:
        with self.lock:
            if self.files:
                faulthandler.dump_traceback_later(self.gil_patience, file=self.files[0])

    @_harmless
    def stop(self) -> None:
        with self.lock:
            files, self.files = self.files, []
            if not files:
                return
            faulthandler.cancel_dump_traceback_later()
            os.close(files[0])
            # A handler set since may pass the signal on to ours, so ours then keeps its file.
            if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                faulthandler.unregister(signal.SIGTERM)
                os.close(files[1])

    def remove(self) -> None:
        for path in self.paths:
            with suppress(OSError):
                os.unlink(path)
        with suppress(OSError):
            os.rmdir(os.path.dirname(self.paths[0]))


class _Movement:
    """Tells whether the thread that made it is getting anywhere, by samples of its stack."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.forget()

    def forget(self) -> None:
        self.lines: list[tuple[Any, int]] = []
        self.counters: list[Any] | None = None
        self.objects: set[int] = set()

    def has_moved(self) -> bool:
        """Compares the lines with the last sample's, and then the variables of a slow loop.

        The standard library is left out, since its waits go round in circles.
        """
        top = sys._current_frames().get(self.thread)
        stack = traceback.walk_stack(top) if top else ()
        frames = [each for each, _ in stack if not _STANDARD_LIBRARY.match(each.f_code.co_filename)]
        lines = [(frame.f_code, frame.f_lineno) for frame in frames]
        if lines != self.lines:
            self.lines, self.counters = lines, None
            return True
        values = [
            value for frame in filter(_may_read, frames) for value in [*frame.f_locals.values()]
        ]
        counters = [each for each in values if type(each) is int]
        counters += [len(each) for each in values if type(each) in (list, dict, set)]
        objects = {id(each) for each in values if type(each) is not float}  # floats are clocks
        moved = self.counters is not None and (counters != self.counters or objects - self.objects)
        self.counters = counters
        self.objects |= objects
        return bool(moved)


def _may_read(frame: Any) -> bool:
    """Before Python 3.13 a read keeps a frame's variables alive, so it avoids those of models."""
    code = frame.f_code
    in_model = code.co_name in ("forward", "compute_loss") or "/transformers/" in code.co_filename
    return not in_model and code.co_name != "<module>"


def _before_fork() -> None:
    """Cancels the timer: a child that inherited it would wait for its thread for ever."""
    if _Stacks.latest:
        _Stacks.latest.lock.acquire()
        if _Stacks.latest.files:
            faulthandler.cancel_dump_traceback_later()


def _after_fork() -> None:
    if _Stacks.latest:
        with suppress(RuntimeError):
            _Stacks.latest.lock.release()


def _in_child() -> None:
    if _Stacks.latest:
        _Stacks.latest.lock = threading.RLock()
        _Stacks.latest.stop()


def _weight_with_nan(model: Any) -> str | None:
    """Returns the name of a trained weight that holds NaN. It reads only this rank's shards."""
    for name, weight in model.named_parameters():
        shard = getattr(weight, "ds_tensor", weight).detach()  # DeepSpeed's ZeRO-3
        shard = shard.to_local() if hasattr(shard, "to_local") else shard  # FSDP
        is_readable = shard.is_floating_point() and shard.element_size() > 1 and not shard.is_meta
        if weight.requires_grad and is_readable and shard.numel() and shard.max().isnan():
            return str(name)[:_LONGEST_TEXT]
    return None


def _left_training(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name in ("train", "fit") for frame, _ in frames)


def _describe(error: BaseException | None) -> dict[str, Any]:
    return {"errors": _error_texts(error), "place": _place(error)}


def _error_texts(error: BaseException | None) -> list[str]:
    """Returns the exception's text, then that of each one that it followed from."""
    texts: list[str] = []
    while error is not None and len(texts) < _CHAINED_ERRORS:
        text = "".join(traceback.format_exception_only(type(error), error)).strip()
        # An error that is passed on from a worker ends with the worker's own traceback.
        text = text.rpartition("\n")[2] if "Original Traceback" in text else text
        text = "\n".join(map(mask, text[: 2 * _LONGEST_ERROR].splitlines()))
        texts.append(
            text if len(text) <= _LONGEST_ERROR else text[:_LONGEST_ERROR].rsplit(None, 1)[0]
        )
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return texts


def _place(error: BaseException | None) -> str | None:
    """Returns the innermost call in the user's own code."""
    place = None
    for frame, line in traceback.walk_tb(error.__traceback__) if error is not None else ():
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        if (
            not re.search(r"(site|dist)-packages|/lib/python3|/_watcher_job/|^<", file)
            and name != "<module>"
        ):
            place = f"{name} ({os.path.basename(file)}:{line})"
    return place


def _output_file() -> str | None:
    """Returns the file that the job prints to. Under srun, that is Slurm's default name."""
    name = f"slurm-{os.environ.get('SLURM_JOB_ID')}.out"
    for path in ("/proc/self/fd/2", os.path.join(os.environ.get("SLURM_SUBMIT_DIR", ""), name)):
        if os.path.isfile(path := os.path.realpath(path)):
            return path
    return None


def _raise_flag(key: str) -> None:
    _store().add(key, 1)


def _is_raised(key: str) -> bool:
    """Reads a flag by adding 0: `get` would wait for the key, and torch 2.1 has no `check`."""
    return bool(_store().add(key, 0))


def _store() -> Any:
    """Returns the key-value store through which the ranks found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def _identify() -> tuple[str, float | None]:
    """Returns a new launch's name, and when the process started.

    The name ends with the boot id and start ticks, which tell a reused pid whatever the clock does.
    """
    name = uuid.uuid4().hex[:12]
    with suppress(LookupError, ValueError):
        ticks = int(_read("/proc/self/stat").rpartition(")")[2].split()[19])
        started_at = _counters("/proc/stat")["btime"] + ticks / os.sysconf("SC_CLK_TCK")
        return f"{name}.{_read('/proc/sys/kernel/random/boot_id')[:8]}.{ticks}", started_at
    return name, None


def _plain(value: Any) -> Any:
    """Returns strict JSON, or `None`. It leaves a device's tensor unread, not to synchronise."""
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
    """Returns the fullest reading of each pool. A pool that cannot be read is left out."""
    pools = []
    with suppress(Exception):
        card = max(_accelerator_memory(device, ranks), key=lambda e: e["used"] / e["capacity"])
        pools.append({"pool": "GPU memory", **card, "accelerator": True})
    for pool, read in (("host RAM", _host_memory), ("cgroup memory", _cgroup_memory)):
        with suppress(Exception):
            used, capacity = max(read(), key=lambda reading: reading[0] / reading[1])
            pools.append({"pool": pool, "used": used, "capacity": capacity, "accelerator": False})
    return pools


def _accelerator_memory(device: Any, ranks: int) -> list[dict[str, int]]:
    """Reads each card in use. The allocator's cache is not counted, since it can give that up."""
    backend = getattr(torch, device.type)
    if device.type == "cpu" or not backend.is_initialized():
        return []
    cards = []
    for each in [device] if ranks > 1 else range(backend.device_count()):
        counters = backend.memory_stats(each)
        if peak := counters.get("allocated_bytes.all.peak"):  # asking an idle card would claim it
            card = {"used": peak, "capacity": backend.get_device_properties(each).total_memory}
            with suppress(Exception):  # not every backend has these
                free, total = backend.mem_get_info(each)
                card["outside"] = max(0, total - free - counters["reserved_bytes.all.current"])
                card["alloc_retries"] = counters["num_alloc_retries"]
            cards.append(card)
    return cards


def _host_memory() -> list[tuple[int, int]]:
    kibibytes = _counters("/proc/meminfo")
    total = kibibytes["MemTotal:"]
    return [((total - kibibytes["MemAvailable:"]) * 1024, total * 1024)]


def _cgroup_memory(root: str = "/") -> list[tuple[int, int]]:
    """Reads every limit on the way to the root: Slurm limits the job, not its tasks."""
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


# An error can quote a key, and people share their output folders. Since this file stands alone,
# the rest of it is a copy of watcher/jobs/output/masking.py. A test keeps the two alike.
_MASK = "***"

# A value beside a name that says it is secret. The first group stays.
_SECRET_NAME = (
    r"(?:(?<![a-z])(?<!eos_)(?<!bos_)(?<!pad_)(?<!unk_)token|(?:auth|access|hub|api)token|secret"
    r"|passw(?:or)?d|passphrase|(?<![a-z])(?<! )(?:pass|sig)|(?<![a-z])(?:pwd|auth)"
    r"|credentials?|signature|cookie"
    r"|authorization|(?:api|access|secret|private|account|wandb|license)[ _-]?key(?:[_-]?id)?"
    r"|(?<=[_?&-])key|(?-i:(?<=[A-Z])TOKEN))"
)
_VALUE = r"""(?:(?<=")[^"]+|(?<=')[^']+|[^\s'",&]+)"""
_NAMED = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://)[^\s/]+(?=@)",
        r"(\b(?:bearer|basic) +)(?=\S*[\d=_.-]|\S{16})[\w.~+/=-]{6,}",
        rf"""({_SECRET_NAME}['"]? *[=:] *['"]?)(?!bearer |basic |[ '"<]){_VALUE}""",
        rf"""(--[\w-]{{0,30}}?{_SECRET_NAME}['",]* +['"]?){_VALUE}""",
        r"(\w -p ?)(?![\s/.~-]|\d+\b)[^\s'\"]+",  # in a command that nothing marks as one
        r"""( (?:-u|--user)[ =][^\s:]+:)[^\s'"]+""",
        rf"""({_SECRET_NAME} +(?:is +|provided: +)?['"]?)(?=[^\s'"]*\d)[^\s'",]{{6,}}""",
    )
]

# `requests` gives a URL's path apart from its host.
_URL = re.compile(
    r"""(?:\b(?P<scheme>[a-z][a-z0-9+]{0,20})://[^\s/?#'"<>]*|\burl[:=] ?['"]?(?=/)"""
    r"""|(?<![\w/.-])(?:[a-z0-9-]{1,40}\.){1,4}(?:com|org|net|io|app|ai|cn|sh)(?=/))"""
    r"""(?P<rest>[^\s'"<>]*?)(?=[.,;:)\]]{0,4}(?:[\s'"<>]|$))""",
    re.IGNORECASE,
)
# Under any other scheme, as in a notifier's URL, even the host can be a token.
_WEB = ("", "http", "https", "ws", "wss")
_PLACES = ("file", "s3", "s3a", "gs", "gcs", "az", "hdfs", "hf", "tcp", "env", "sqlite")
_DOCUMENT = re.compile(r"(?:/[\w.-]+)+\.(?:html?|md|json|py|txt|csv|bin|pt|safetensors|zip|gz)")

# How Python, launchers, shells and argparse quote a command. The group is its words.
_COMMANDS = [
    re.compile(pattern)
    for pattern in (
        r"""[Cc]ommand (['"`\[].+?)(?= returned non| died with| timed out| failed| exited|$)""",
        r"(\['.*'\])(?= exits with)",
        r"(?:Killed|Terminated|Hangup|Aborted|[Ff]ault|dumped\)|Bus error|instruction) {2,}(.+)",
        r"(?:^zsh: [a-z ]+? {2}|dumped\) |cmdline: |\b(?:cmd|command) ?[=:] )(.+)",
        r"(?i)(?:command failed|(?:failed to|could not|cannot) (?:run|execute)): (.+)",
        r"unrecognized (arguments: .+)",
    )
]
_COMMAND_WORD = re.compile(r"""[^\s'"`,\[\]()]+""")
_HARMLESS_WORD = re.compile(r"--[a-z][\w-]*|-\w|\.{0,2}(?:/[\w.-]+)+/?|[\w./-]+\.(?:py|sh|ya?ml)")
_OPTION = re.compile(r"--[a-z][\w-]*=|-\w|\w+=")

_BASE64 = re.compile(r"(?<![\w+/-])[\w+/-]{30,}={0,2}(?![\w+/-])", re.ASCII)
_LONG_NAME = re.compile(r"[\w+-]{16,}", re.ASCII)
_UNBROKEN = re.compile(r"(?<![A-Za-z0-9])(?!0x|\d+(?![A-Za-z0-9]))[A-Za-z0-9]{16,}")
# A run's name or a cache's hash looks random, but without it the error is of no use.
_ABOUT_A_FILE = re.compile(r"^[^']{0,80}\[Errno \d+\] [A-Za-z ]+: '\.{0,2}/[^'\s]*'$")
_CPP_SYMBOL = re.compile(r"ZN?K?\d+(?:c10|at|torch|caffe2|flash)")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_WORD = re.compile(r"[A-Z][a-z]{2,}|[a-z]{3,}")
_UNSPEAKABLE = re.compile(r"^[^aeiouy]*$|[^aeiouy]{4}|q[^uw]|[jvxz][^aeiouypt]|(.)\1\1", re.I)


def mask(line: str) -> str:
    """Mask named secrets, a command's arguments, a URL's path, and long random strings."""
    for command in _COMMANDS:
        line = command.sub(_without_arguments, line)
    line = " ".join(line.split())
    for named in _NAMED:
        line = named.sub(rf"\1{_MASK}", line)
    line = _URL.sub(_without_path, line)
    if _ABOUT_A_FILE.search(line):
        return line
    line = _BASE64.sub(lambda found: _MASK if _is_base64(found[0]) else found[0], line)
    return _LONG_NAME.sub(lambda found: _MASK if _holds_random(found[0]) else found[0], line)


def _without_arguments(found: re.Match[str]) -> str:
    """Keep the program, its script, its options' names and paths."""
    has_program = False

    def masked(word: re.Match[str]) -> str:
        nonlocal has_program
        option = _OPTION.match(word[0])
        is_program, has_program = not (has_program or option), has_program or not option
        if is_program or _HARMLESS_WORD.fullmatch(word[0]):
            return word[0]
        return (option[0] if option else "") + _MASK

    return found.string[found.start() : found.start(1)] + _COMMAND_WORD.sub(masked, found[1])


def _without_path(found: re.Match[str]) -> str:
    """Keep the host, and a path that names a document. A webhook's path is its password."""
    scheme, rest = (found["scheme"] or "").lower(), found["rest"]
    if scheme not in (*_WEB, *_PLACES):
        return f"{scheme}://{_MASK}"
    path, has_query, _ = rest.partition("?")
    if scheme in _WEB and path.strip("/") and not _DOCUMENT.fullmatch(path.partition("#")[0]):
        path, has_query = f"/{_MASK}", ""
    return found[0].removesuffix(rest) + path + (f"?{_MASK}" if has_query else "")


def _holds_random(name: str) -> bool:
    return bool(_UUID.search(name)) or any(map(_is_random, _UNBROKEN.findall(name)))


def _is_base64(text: str) -> bool:
    """Tell a key that holds a few slashes or dashes from a path, or from a run's name."""
    is_mixed = not (text.islower() or text.isupper())
    has_few_breaks = sum(map(text.count, "/_-")) <= len(text) / 7
    return is_mixed and has_few_breaks and _share_of_words(text) < 0.45


def _is_random(text: str) -> bool:
    """Tell a long run of letters and digits from a name in code, which is made of words."""
    if text.endswith(("Error", "Exception")) or _CPP_SYMBOL.match(text):
        return False
    if text.islower() or text.isupper():
        letters = text.rstrip("0123456789")
        return not letters.isalpha() or bool(_UNSPEAKABLE.search(letters))
    return _share_of_words(text) < (0.6 if len(text) < 30 else 0.8)


def _share_of_words(text: str) -> float:
    words = [each for each in _WORD.findall(text) if not _UNSPEAKABLE.search(each)]
    return sum(map(len, words)) / len(text)
