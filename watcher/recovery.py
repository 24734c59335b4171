"""Chooses the checkpoint to roll a run back to, and makes sure that the run has stopped."""

import os
import time
from contextlib import suppress
from pathlib import PurePath

from watcher.checkpoints.last_good import newest_sound
from watcher.checkpoints.rollback import Rollback, carry_out, plan
from watcher.engine.run import Run
from watcher.files.errors import Unreadable
from watcher.frameworks.single_files import step_of
from watcher.jobs.probes.host import Probes
from watcher.jobs.probes.trainers import trainers_of
from watcher.judging import judge_folder, targets_of
from watcher.model.action import ActionError
from watcher.model.checkpoint_names import step_in
from watcher.model.snapshot import KEPT_FOLDER, Checkpoint
from watcher.model.text import duration
from watcher.settings import Settings

_MISSED_GAPS = 2
_RUN_LEVELS = 3
_WORTH_WAITING = 20.0
_OTHER_HOST_SECONDS = 60.0  # the callback writes far more often than this


def roll_back(
    path: str,
    settings: Settings,
    *,
    dry_run: bool = False,
    force: bool = False,
    newest: bool = False,
) -> tuple[Run, Rollback]:
    """Roll back the run at `path`, or to the checkpoint there. Raises ActionError or Unreadable.

    With `force`, the run is known to have stopped. With `newest`, as little as possible is lost,
    even if an earlier checkpoint evaluated better.
    """
    folder, step = run_and_step(path, settings)
    run = judge_folder(folder, settings)
    if not (force or dry_run):
        _require_stopped(run, settings)
    rollback = plan(run.path, run.seen, _choose(run, step, newest=newest))
    if not dry_run:
        carry_out(rollback)
    return run, rollback


def run_and_step(path: str, settings: Settings) -> tuple[str, int | None]:
    """Split a path into its run and the step that it names. That checkpoint need not exist."""
    parent, name = os.path.split(os.path.abspath(path))
    run, in_kept, copy = f"{parent}/{name}".partition(f"/{KEPT_FOLDER}/")
    if in_kept:
        return run, step_in(copy.partition("/")[0])
    if (step := step_in(name)) is not None:
        return parent, step
    if name.endswith(".ckpt"):
        return _run_of(os.path.realpath(path), settings), step_of(path)
    return path, None


def _run_of(checkpoint: str, settings: Settings) -> str:
    """Find the run of a checkpoint file, whose log may be in a folder above or beside it."""
    home = os.path.dirname(checkpoint)
    for top in PurePath(checkpoint).parents[:_RUN_LEVELS]:
        with suppress(Unreadable):
            for files in reversed(targets_of(str(top), settings)):
                if any(os.path.dirname(each.path) == home for each in files.other_checkpoints):
                    return files.run
    return home


def _choose(run: Run, step: int | None, *, newest: bool) -> Checkpoint:
    good = newest_sound(run.resumable, run.incidents) if newest else run.last_good()
    if step is None:
        if good is None:
            raise ActionError(run.seen.problem or f"{run.path} has no good checkpoint on disk")
        step = good.step
    copies = [each for each in run.checkpoints if each.step == step]
    if sound := newest_sound(copies, run.incidents):
        return sound
    why = "is not on disk" if not copies else "was saved after the trouble began"
    why = next((f"cannot be used: {each.flaw}" for each in copies if each.flaw), why)
    instead = f"; the last good one is {good.path}" if good else ""
    raise ActionError(f"the checkpoint of step {step} {why}{instead}")


def _require_stopped(run: Run, settings: Settings) -> None:
    process = run.seen.process
    alive = Probes().is_alive(process) if process else None
    pids = [process.pid] if process and alive and not run.ended else []
    if pids := pids or [each.pid for each in trainers_of([run.path])[run.path]]:
        raise ActionError(f"{run.path} is still training, in process {pids[0]}; stop it first")
    if run.seen.ending or alive is False:
        return
    # Only the files can tell, and the job may be on another machine.
    quiet = time.time() - run.seen.last_write
    needed = max(_MISSED_GAPS * run.timer.usual_gap, _OTHER_HOST_SECONDS if process else 0.0)
    if 0 < needed - quiet <= _WORTH_WAITING:
        time.sleep(needed - quiet)
        quiet = needed if judge_folder(run.path, settings).seen.step == run.seen.step else 0.0
    if quiet < needed:
        raise ActionError(
            f"{run.path} seems to be still training: it last wrote {duration(quiet)} ago."
            " Stop it first, or add --force if it has stopped"
        )
