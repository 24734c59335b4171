"""Carries out the actions that end the job and launch it again."""

import os
import time

from msgspec.structs import replace

from watcher.checkpoints import rollback
from watcher.engine.restart import drop_budget
from watcher.files.run_files import modified_at
from watcher.frameworks.catalog import framework_of
from watcher.jobs import exit_record
from watcher.launcher import relaunch
from watcher.launcher.injected.records import Plan
from watcher.launcher.launcher import Launcher
from watcher.launcher.trainings import Trainings
from watcher.model.action import ActionError
from watcher.model.job import Failure, JobState
from watcher.model.restart import Restart, RestartPlan, RestartState, Setback, Trouble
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
    launcher: Launcher, restart: Restart, seen: Snapshot | None, trainings: Trainings
) -> Restart:
    """End the job, roll its run back, and launch the command again. Returns how that went.

    `seen` is the run, if a folder is known.
    """
    options = launcher.options
    try:
        end_job(launcher, restart.run, seen, restart.setback)
        restart, checkpoint = _roll_back(launcher, restart, seen)
        if launcher.is_asked_to_end(seen.progress_at if seen else None):
            raise ActionError("a person or the scheduler ended it meanwhile")
        command, words = options.command, options.resume_with
        if words is not None and (checkpoint or restart.plan.by_words):
            command = relaunch.resumed_command(command, words, checkpoint)
        plans = launcher.plans  # a launch that never reached its folder has left them unused
        if seen:
            exit_record.remove(restart.run)
            plans = _plans(launcher, restart.plan, checkpoint, trainings)
        launcher.launch(plans, command)
    except ActionError as error:
        return replace(restart, state=RestartState.FAILED, error=str(error))
    except OSError as error:
        name = os.fsdecode(error.filename or options.command[0])
        why = f"the command could not be launched again: {name}: {error.strerror or error}"
        return replace(restart, state=RestartState.FAILED, error=why)
    return replace(restart, state=RestartState.LAUNCHED)


def _roll_back(
    launcher: Launcher, restart: Restart, seen: Snapshot | None
) -> tuple[Restart, str | None]:
    """Return the restart with what was set aside, and the path to resume from."""
    good, is_harmed = restart.plan.checkpoint, restart.setback.harms_weights
    path = good.path if good else None
    if not (seen and framework_of(seen).resumes):
        is_file = good and is_harmed and os.path.isfile(good.path)
        if good and is_file and modified_at(os.stat(good.path)) > good.written_at:
            raise ActionError(f"the job overwrote {path} before it could be ended")
        return restart, path
    is_own = good and (good in seen.checkpoints or good.path.startswith(restart.run + os.sep))
    own = good if is_own else None
    since = _launched_at(launcher) if is_harmed else None
    done = rollback.plan(restart.run, seen, own, results_since=since)
    rollback.carry_out(done)
    restart = replace(restart, set_aside=tuple(done.set_aside), set_aside_in=done.folder)
    return restart, done.path if own else path


def _plans(
    launcher: Launcher, plan: RestartPlan, checkpoint: str | None, trainings: Trainings
) -> list[Plan]:
    """Return the plans for the job: those of its finished stages, and then the broken one's."""
    taker = trainings.latest or trainings.plan
    if plan.by_words or taker is None:
        return []
    earlier = trainings.plans_for_earlier_stages(launcher.plans)
    if earlier is None:
        raise ActionError("the final weights of an earlier stage are gone")
    steps = trainings.latest.max_steps if trainings.latest else 0
    budget = drop_budget(steps) if plan.drops_updates else 0
    broken = Plan(
        taker.training, checkpoint, plan.lr_scale, drop_budget=budget, skip_steps=plan.skip_steps
    )
    return [*earlier, broken]


def _launched_at(launcher: Launcher) -> float:
    return time.time() - (time.monotonic() - launcher.job.started_at)
