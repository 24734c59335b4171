"""How to get a run back. Each line here has a test that follows it with the real Trainer."""

import os
from itertools import pairwise

from watcher.checkpoints import last_good
from watcher.engine.run import Run
from watcher.frameworks.catalog import framework_of
from watcher.model.incident import Fault, Incident, Severity
from watcher.model.message import Fact, Role
from watcher.model.restart import Reason
from watcher.model.snapshot import Checkpoint
from watcher.model.text import command_line
from watcher.rules import loss, stall
from watcher.rules.base import Harm
from watcher.rules.catalog import harm

_LAST_GOOD = "Last good checkpoint"
_MAY_RESTART = {None, Reason.RECOVERING, Reason.SHOWS_LIFE}
_LET_RUN = {Reason.RECOVERING, Reason.SAME_RISE}


def way_back(run: Run, incident: Incident | None = None, *, keeps: bool = False) -> list[Fact]:
    """Name the checkpoint to go back to, and the one command that resumes from it.

    It is for one incident, or for all that are open. `keeps` is whether `keep_last_good` is on.
    """
    if incident and not incident.is_open:
        earlier = last_good.before(incident, run.resumable, run.incidents)
        return [Fact(_LAST_GOOD, earlier.path if earlier else "none on disk", Role.CHECKPOINT)]
    good, framework = run.last_good(), framework_of(run.seen)
    at_risk = not (run.ended or run.stalled) and bool(_harmful(run))
    notes = caveats(run, good, training=at_risk and framework.resumes, keeps=keeps)
    if last_good.never_learned(run.incidents):
        return [Fact(_LAST_GOOD, "none, since the run has never learned", Role.CHECKPOINT)]
    if good is None:
        return [Fact(_LAST_GOOD, "none on disk", Role.CHECKPOINT), *notes]
    traits = [f"step {good.step}" if good.is_step_exact else os.path.basename(good.path)]
    traits += ["weights verified"] if good.integrity == "verified" else []
    traits += ["kept safe by watcher"] if good.kept else []
    troubles = [incident] if incident else [each for each in run.incidents if each.is_open]
    checkpoint = Fact(_LAST_GOOD, ", ".join(traits), Role.CHECKPOINT)
    return [checkpoint, _next_move(run, good, troubles), *_newer_but_worse(run, good), *notes]


def other_ways(run: Run) -> list[Fact]:
    """Say how to resume without `watcher run`. The page and `check` have room for this."""
    good, framework = run.last_good(), framework_of(run.seen)
    if good is None or not framework.can_resume_from(good.path):
        return []
    argument = framework.resume_argument(good.path)
    if not any(each.step > good.step for each in run.checkpoints) and not _harmful(run):
        return [Fact("Or give your script", argument, Role.RESUME)]
    rollback = command_line("watcher", "rollback", good.path)
    return [
        Fact("Or, with the job stopped, set the later checkpoints aside", rollback, Role.RECOVERY),
        Fact("and give your script", argument, Role.RESUME),
    ]


def _next_move(run: Run, good: Checkpoint, troubles: list[Incident]) -> Fact:
    if not framework_of(run.seen).can_resume_from(good.path):
        return Fact("Resume with", good.path, Role.RESUME)
    if {harm(each.fault) for each in troubles} == {Harm.WORSE} and not run.stalled:
        return Fact("Use", good.path, Role.RESUME)  # training on from it would overfit again
    entries = run.ledger.open_entries()
    reasons = {each.not_restarted for each in entries}
    if run.will_restart and reasons <= _MAY_RESTART and all(map(_is_restarted, troubles)):
        return Fact("Next", "Watcher restarts it if it does not recover.")
    is_ended = any(each.ended_the_job or each.stops_training for each in entries)
    is_critical = any(each.fault.severity is Severity.CRITICAL for each in troubles)
    if run.ended or run.state == "died" or is_ended:
        label = "Resume with"
    elif run.stalled or (is_critical and reasons.isdisjoint(_LET_RUN)):
        label = "Stop the job, then run"
    else:
        label = "If it does not recover, stop it and run"
    # A plain resume restores the old rate, whatever the script's own flags say.
    rate = ["--lr-scale", "0.1"] if any(each.fault.lower_rate for each in troubles) else []
    command = command_line("watcher", "run", "--resume", good.path, *rate, "--", "YOUR_COMMAND")
    return Fact(label, command, Role.RECOVERY)


def _is_restarted(incident: Incident) -> bool:
    """Return whether this is of a kind that `--restarts` answers, once it is bad enough."""
    return incident.key == loss.RISE or incident.key in stall.STOPPED_KEYS


def _newer_but_worse(run: Run, good: Checkpoint) -> list[Fact]:
    """Say why an old checkpoint is offered, where a newer one is sound too."""
    newest = last_good.newest_sound(run.resumable, run.incidents)
    worse = [e.fault for e in run.incidents if e.is_open and harm(e.fault) is Harm.WORSE]
    if not (worse and newest and newest.step > good.step):
        return []
    text = (
        f"Step {good.step} is offered because {worse[0].metric} has been worse since its best, at"
        f" step {worse[0].good_step}. The newest sound checkpoint is {newest.path}"
    )
    return [Fact("Note", text, Role.CAVEAT)]


def caveats(
    run: Run, good: Checkpoint | None, *, training: bool, keeps: bool = False
) -> list[Fact]:
    """Return what someone who is about to rely on this checkpoint should know."""
    notes = []
    if good and good.verification and good.verification.stripped:
        notes.append(f"A resume from it may fail: {good.verification.reason}.")
    elif good and good.integrity == "unverified" and _some_verified(run):
        reason = good.verification.reason if good.verification else "it has not been opened"
        notes.append(f"Unlike others of this run, it is not verified: {reason}.")
    lacks_optimizer = good and good.verification and good.verification.has_optimizer is False
    if lacks_optimizer and framework_of(run.seen).writes_state:  # known by its file names
        notes.append(
            "It has no optimizer state: a resume starts a fresh optimizer and schedule,"
            " and fails under DeepSpeed."
        )
    saves = _saves_until_rotated(run, good) if good and training and not keeps else None
    if saves is not None:
        when = "at the next save" if saves == 1 else f"in {saves} saves"
        notes.append(f"Rotation will delete it {when}: copy it now, unless watcher is keeping it.")
    notes += _already_gone(run, good)
    return [Fact("Note", note, Role.CAVEAT) for note in notes]


def _harmful(run: Run) -> list[Fault]:
    return [e.fault for e in run.incidents if e.is_open and last_good.worth_going_back(e)]


def _some_verified(run: Run) -> bool:
    return any(each.integrity == "verified" for each in run.checkpoints)


def _saves_until_rotated(run: Run, good: Checkpoint) -> int | None:
    steps = [each.step for each in run.checkpoints if not each.kept]
    gaps = {later - earlier for earlier, later in pairwise(steps)}
    rotates = len(gaps) == 1 and steps[0] > min(gaps)  # evenly spaced, and the first are gone
    limit = run.seen.schedule.save_total_limit or (len(steps) if rotates else None)
    best = run.seen.best_step
    if limit is None or good.kept or good.step == best:
        return None
    spared = sum(step > good.step or step == best for step in steps)
    return max(1, limit - spared)


def _already_gone(run: Run, good: Checkpoint | None) -> list[str]:
    faults = _harmful(run)
    if not faults:
        return []
    first = min(faults, key=lambda fault: fault.good_step or 0)
    good_step = first.good_step or 0
    have = good.step if good and good.row_step <= good_step else 0
    on_disk, schedule = {each.step for each in run.checkpoints}, run.seen.schedule
    every = schedule.save_steps if schedule.save_strategy in (None, "steps") else None
    regular = every and all(step % every == 0 for step in on_disk - {run.seen.step})
    saved = good_step // every * every if every and regular and on_disk else 0
    if saved > have and saved not in on_disk:
        what = "best" if harm(first) is Harm.WORSE else "last good"
        return [f"The {what} checkpoint, of step {saved}, has already been deleted."]
    is_saved = any(good_step in (each.step, each.row_step) for each in run.checkpoints)
    if harm(first) is Harm.WORSE and not is_saved:
        return [f"The best evaluation was at step {good_step}, which has no checkpoint on disk."]
    return []
