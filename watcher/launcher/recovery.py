"""Prepares a run's folder for the next launch."""

import json
import os
import time
from contextlib import suppress

from watcher.checkpoints.rollback import Rollback, carry_out, plan
from watcher.engine.run import Run
from watcher.files.errors import Unreadable
from watcher.launcher.channel import Report
from watcher.launcher.diagnosis import harm_to_weights
from watcher.launcher.injected.link import Resume
from watcher.logs.callback_log import CALLBACK_FORMAT
from watcher.model.checkpoint_names import checkpoint_name
from watcher.model.errors import ActionError
from watcher.model.incident import Fault, Severity
from watcher.model.observation import CALLBACK_LOG, Checkpoint
from watcher.offline.judging import judge_folder
from watcher.offline.rollback import roll_back
from watcher.settings import Settings

# The scale of the latest launch. A checkpoint from before the rate was lowered does not have it.
_SCALE_FILE = "_watcher-lr-scale.json"


def judged(training: Report | None, settings: Settings) -> Run | None:
    with suppress(Unreadable):
        return judge_folder(training.folder, settings) if training else None
    return None


def go_back(run: Run, good_step: int, settings: Settings) -> Rollback:
    """To that checkpoint, or to the start for 0. Raises ActionError or Unreadable."""
    name = os.path.join(run.path, checkpoint_name(good_step))
    if good_step:
        return roll_back(name, settings, force=True, newest=True)[1]
    rollback = plan(run.path, Checkpoint(name, 0, 0.0))
    carry_out(rollback)
    return rollback


def last_checkpoint(folder: str, settings: Settings) -> str | None:
    """Of an earlier stage of the command, which is not to be trained all over again."""
    with suppress(ActionError, Unreadable):
        return roll_back(folder, settings, force=True, newest=True)[1].path
    return None


def resume_by_hand(
    path: str, settings: Settings, lr_scale: float | None
) -> tuple[Rollback, Resume]:
    """For `--resume`. Raises ActionError or Unreadable.

    The same command again, as after a requeue, lowers the rate further only if the run broke again.
    """
    run, rollback = roll_back(path, settings, newest=True)
    scale = _noted_scale(run)
    if lr_scale:
        scale = scale * lr_scale if harm_to_weights(run) else min(scale, lr_scale)
    return rollback, (rollback.path, scale)


def note_death(run: Run, fault: Fault) -> None:
    """Only the launcher has the exit status. In the log, `watcher why` and any daemon find it."""
    record = {
        "v": CALLBACK_FORMAT,
        "event": "failure",
        "time": time.time(),
        "cause": fault.cause,
        "evidence": fault.evidence,
        "keyboard": fault.severity is Severity.INFO,
    }
    with suppress(OSError):
        flags = os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK
        with open(os.open(os.path.join(run.path, CALLBACK_LOG), flags), "wb") as log:
            log.write(json.dumps(record).encode() + b"\n")


def note_scale(start: Report) -> None:
    path = os.path.join(start.folder, _SCALE_FILE)
    with suppress(OSError):
        if start.lr_scale == 1:
            os.unlink(path)
        else:
            with open(path, "w", encoding="ascii") as file:
                json.dump({"lr_scale": start.lr_scale, "pid": start.pid}, file)


def _noted_scale(run: Run) -> float:
    with (
        suppress(OSError, ValueError, LookupError, TypeError),
        open(os.path.join(run.path, _SCALE_FILE), encoding="ascii") as file,
    ):
        noted, process = json.load(file), run.seen.process
        if process and noted["pid"] == process.pid and 0 < noted["lr_scale"] < 1:
            return float(noted["lr_scale"])
    return 1.0
