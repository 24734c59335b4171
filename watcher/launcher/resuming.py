"""Prepares a run for `watcher run --resume`, and keeps the notes that the next one needs."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from watcher.engine.healing import has_bad_weights
from watcher.engine.restart import ResumeRequest, decide_resume
from watcher.judging import judge_folder
from watcher.launcher.injected.records import Plan, Training
from watcher.launcher.launcher import say
from watcher.model.text import number
from watcher.recovery import roll_back, run_and_step
from watcher.settings import Settings

_NOTES = "_watcher-lr-scale.json"


class _Notes(msgspec.Struct, frozen=True):
    # The scale of the latest launch. A checkpoint from before the rate was lowered lacks it.
    lr_scale: float = 1.0
    pid: int | None = None  # of that launch, since one without watcher has the script's own rate
    resumed: ResumeRequest | None = None  # the last that was carried out


def prepare(path: str, settings: Settings, lr_scale: float | None) -> Plan:
    """Roll back the run or checkpoint at `path`. Raises ActionError or Unreadable."""
    folder, step = run_and_step(path, settings)
    with _one_node_at_a_time(folder):
        run = judge_folder(folder, settings)
        notes, request = _read(run.path), ResumeRequest(step=step, lr_scale=lr_scale)
        is_current = run.seen.process is not None and run.seen.process.pid == notes.pid
        decided = decide_resume(
            request,
            notes.resumed,
            lr_scale=notes.lr_scale if is_current and 0 < notes.lr_scale < 1 else 1.0,
            is_broken=has_bad_weights(run),
        )
        _, rollback = roll_back(folder if decided.step is None else path, settings, newest=True)
        _write(run.path, replace(notes, resumed=request))
    scale = decided.lr_scale
    if step is not None and step != rollback.step:
        say(f"the run has gone on since this --resume; `watcher rollback {path}` goes back again")
    if rollback.set_aside:
        say(f"moved {', '.join(rollback.set_aside)} to {rollback.folder}")
    rate = f", to train at {number(scale)} times the script's learning rate" if scale else ""
    say(f"resuming from {rollback.path}{rate}")
    return Plan(Training(os.path.realpath(run.path)), rollback.path, scale)


def note_scale(run: str, pid: int, lr_scale: float) -> None:
    """Record the share of the script's rate at which a launch trains."""
    notes = _read(run)
    if lr_scale != 1 or notes != _Notes():
        _write(run, replace(notes, lr_scale=lr_scale, pid=pid))


def _read(run: str) -> _Notes:
    with suppress(OSError, msgspec.MsgspecError):
        return msgspec.json.decode(Path(run, _NOTES).read_bytes(), type=_Notes)
    return _Notes()


def _write(run: str, notes: _Notes) -> None:
    with suppress(OSError):
        Path(run, _NOTES).write_bytes(msgspec.json.encode(notes))


@contextmanager
def _one_node_at_a_time(run: str) -> Iterator[None]:
    """Lock the run, so that the `watcher run` of each node comes to the same plan."""
    lock = None
    with suppress(OSError):
        lock = os.open(os.path.join(run, _NOTES), os.O_WRONLY | os.O_CREAT, 0o666)
        fcntl.flock(lock, fcntl.LOCK_EX)
    try:
        yield
    finally:
        if lock is not None:
            os.close(lock)
