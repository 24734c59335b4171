"""Carries out the actions that end the job and launch it again."""

import os
import time

from msgspec.structs import replace

from watcher.checkpoints import rollback
from watcher.frameworks.catalog import framework_of
from watcher.jobs import exit_record
from watcher.launcher import relaunch
from watcher.launcher.injected.records import Plan, Training
from watcher.launcher.launcher import Launcher
from watcher.model.errors import ActionError
from watcher.model.job import Failure, JobState
from watcher.model.restart import Restart, RestartState, Setback, Trouble
from watcher.model.snapshot import Snapshot


def end_job(launcher: Launcher, run: str, seen: Snapshot | None, setback: Setback) -> None:
    """End all the job's processes, and record why, so that `why` blames no person for it.

    Raises ActionError.
    """
    if launcher.poll() is None and seen:
        exit_record.write(run, seen, JobState(state="ended", failure=ended_for(setback)))
    if not launcher.job.end():
        raise ActionError("some of its processes would not end")


def ended_for(setback: Setback) -> Failure:
    fault = setback.fault
    if setback.trouble is Trouble.HUNG:
        where = f", stuck in {fault.evidence}" if fault.evidence else ""
        return Failure("hung", f"Watcher ended the job, which had hung{where}", by_watcher=True)
    if setback.trouble is Trouble.DIED:
        return Failure(fault.cause or "none", fault.evidence, by_watcher=True)
    why = f"Watcher ended the job after {fault.rule} at step {setback.onset}"
    return Failure("none", why, by_watcher=True)


def restart_job(
    launcher: Launcher, restart: Restart, seen: Snapshot | None, training: Training | None
) -> Restart:
    """End the job, roll its run back, and launch the command again. Returns how that went.

    `seen` is the run, if a folder is known, and `training` is the one that is to take the plan.
    """
    plan, options = restart.plan, launcher.options
    checkpoint = plan.checkpoint.path if plan.checkpoint else None
    try:
        end_job(launcher, restart.run, seen, restart.setback)
        if seen and framework_of(seen).resumes:
            since = _launched_at(launcher) if restart.setback.harms_weights else None
            done = rollback.plan(
                restart.run, plan.checkpoint, framework_of(seen), results_since=since
            )
            rollback.carry_out(done)
            checkpoint = done.path if plan.checkpoint else None
            restart = replace(restart, set_aside=tuple(done.set_aside), set_aside_in=done.folder)
        if launcher.is_asked_to_end(seen.progress_at if seen else None):
            raise ActionError("a person or the scheduler ended it meanwhile")
        command, words = options.command, options.resume_with
        if words is not None and (checkpoint or plan.by_words):
            command = relaunch.resumed_command(command, words, checkpoint)
        plans = launcher.plans  # a launch that never reached its folder has left them unused
        if seen:
            exit_record.remove(restart.run)
            plans = [Plan(training, checkpoint, plan.lr_scale)] if training else []
        launcher.launch(plans, command)
    except ActionError as error:
        return replace(restart, state=RestartState.FAILED, error=str(error))
    except OSError as error:
        name = os.fsdecode(error.filename or options.command[0])
        why = f"the command could not be launched again: {name}: {error.strerror or error}"
        return replace(restart, state=RestartState.FAILED, error=why)
    return replace(restart, state=RestartState.LAUNCHED)


def _launched_at(launcher: Launcher) -> float:
    return time.time() - (time.monotonic() - launcher.job.started_at)
