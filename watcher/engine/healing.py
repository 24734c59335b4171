"""The part of `step` for a run whose command `watcher run` has launched. Pure.

It gathers the evidence for `restart.decide`, and settles the restart and the alert together.
"""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median_low

from msgspec.structs import replace

from watcher.checkpoints.last_good import newest_sound, worth_going_back
from watcher.engine import restart, rises
from watcher.engine.ledger import Entry
from watcher.engine.run import Run
from watcher.model.curve import Point
from watcher.model.incident import Incident, Severity
from watcher.model.job import JobState
from watcher.model.restart import (
    EndJob,
    JobAction,
    Launch,
    Reason,
    Restart,
    RestartPlan,
    RestartState,
    Setback,
    Trouble,
)
from watcher.rules import loss, non_finite, stall, unreadable
from watcher.rules.catalog import starts_actions

EXIT_PATIENCE = 60.0  # torchrun gives its other ranks 30 s to end
_LEEWAY_ROWS = 2


def job_of(run: Run, launch: Launch, job: JobState, now: float) -> JobState:
    """Return the state of the run's job, given what the scan found and what the launcher knows."""
    if launch.outcome:
        job = replace(launch.outcome, slurm=job.slurm)
    elif job.state in ("unknown", "ended"):
        # The command's exit is near if one of its processes has ended, and will say more.
        is_recent = now - run.timer.alive_at < EXIT_PATIENCE
        if job.over and is_recent:
            job = replace(job, state="ending")
        elif not job.over:
            job = replace(job, state="alive")
    return replace(job, as_of=run.seen.progress_at)


def take_restarts(run: Run, restarts: Sequence[Restart], now: float) -> None:
    """Note what has come of the run's restarts."""
    known = {each.at: each for each in run.restarts}
    mine = {each.at: each for each in restarts if run.path in (each.run, each.continued_in)}
    news = [each for at, each in mine.items() if known.get(at) != each]
    run.restarts = sorted((known | mine).values(), key=lambda each: each.at)
    if any(each.state is RestartState.NEVER_BEGAN for each in news):
        for entry in run.ledger.open_entries():  # the relaunch has a cause of its own
            if entry.incident.fault.rule == stall.RULE.name:
                run.ledger.drop(entry, "the command was launched again", run.seen.step, now)


def respond(run: Run, launch: Launch | None, now: float) -> JobAction | None:
    """Decide about the run's worst trouble, and mark the incidents that a restart answers."""
    action = _decide(run, launch, now) if launch and not run.is_replaced else None
    began_at = launch.began_at if launch and launch.began_at else -1
    for entry in run.ledger.entries:
        if entry.incident.is_open:
            entry.superseded = run.is_replaced and _ends_with_the_launch(entry.incident)
        elif entry.from_rows and not entry.told and (entry.incident.end_step or 0) <= began_at:
            entry.done = True  # it was over before this launch
    return action


def is_undecided(run: Run) -> bool:
    """Return whether the end of the run's files may not be the end of the run."""
    entries = run.ledger.open_entries()
    return run.is_replaced or any(each.not_restarted is Reason.UNDECIDED for each in entries)


def has_bad_weights(run: Run) -> bool:
    """Return whether the run has turned NaN or diverged, and has not been rolled back since."""
    kinds = {_kind_of(each) for each in run.incidents if each.is_open}
    return not kinds.isdisjoint((Trouble.NON_FINITE, Trouble.DIVERGED))


def _decide(run: Run, launch: Launch, now: float) -> JobAction | None:
    process = run.seen.process
    is_earlier_launch = launch.pid is not None and not (process and process.pid == launch.pid)
    found = None if is_earlier_launch and launch.running else _trouble(run, launch)
    if found is None:
        return None
    entry, trouble = found
    setback = _setback(run, launch, entry.incident, trouble)
    good = newest_sound(run.resumable, run.incidents)
    evidence = restart.RestartEvidence(
        setback=setback, launch=launch, good=good, training_over=run.ended
    )
    decision = restart.decide(evidence)
    if isinstance(decision, RestartPlan):
        entry.not_restarted, run.ledger.finish_told = None, False
        run.restarts = [*run.restarts, _restart(run, launch, setback, decision, now)]
        return run.restarts[-1]
    if decision is Reason.FAILED and entry.not_restarted is not decision:
        entry.tell_again()
    entry.not_restarted = decision
    if launch.running and not entry.job_ended and restart.ends_job(setback, decision):
        entry.job_ended = True
        entry.tell_again()
        return EndJob(setback)
    return None


def _restart(run: Run, launch: Launch, setback: Setback, plan: RestartPlan, now: float) -> Restart:
    return Restart(
        run=run.path,
        at=now,
        number=restart.restarts_used(launch.earlier) + (not plan.restores_rate),
        allowed=launch.policy.restarts,
        setback=setback,
        plan=plan,
        replaced=run.seen.process.launch if run.seen.process else None,
    )


def _trouble(run: Run, launch: Launch) -> tuple[Entry, Trouble] | None:
    """Return the incident that calls for a restart. Bad weights explain a death that follows."""
    found = {
        trouble: entry
        for entry in run.ledger.open_entries()
        if not entry.dismissed and (trouble := _kind_of(entry.incident))
    }
    order = [Trouble.NON_FINITE, Trouble.DIVERGED, Trouble.DIED, Trouble.HUNG]
    rise, stopped = found.get(Trouble.DIVERGED), found.keys() & order[2:]
    if launch.began_at is None:  # the rows are those of the launch before
        order = order[2:]
    elif rise and stopped and rise.not_restarted in (Reason.RECOVERING, Reason.SAME_RISE):
        order.remove(Trouble.DIVERGED)
    return next(((found[each], each) for each in order if each in found), None)


def _kind_of(incident: Incident) -> Trouble | None:
    fault = incident.fault
    if not starts_actions(incident):
        return None
    if fault.rule == stall.RULE.name:
        return Trouble.HUNG if fault.cause == "hung" else Trouble.DIED
    if fault.severity is not Severity.CRITICAL:
        return None
    if non_finite.NAME in (fault.rule, incident.key):  # in the log, or in saved weights
        return Trouble.NON_FINITE
    return Trouble.DIVERGED if fault.rule == loss.DIVERGENCE_RULE.name else None


def _setback(run: Run, launch: Launch, incident: Incident, trouble: Trouble) -> Setback:
    losses = _losses(run) if trouble in (Trouble.NON_FINITE, Trouble.DIVERGED) else []
    gaps = [later[0] - earlier[0] for earlier, later in pairwise(losses[-10:])]
    has_begun = launch.began_at is not None
    is_rise = trouble is Trouble.DIVERGED
    return Setback(
        trouble=trouble,
        fault=incident.fault,
        step=run.seen.step if has_begun else None,
        onset=incident.step if has_begun else None,
        leeway=_LEEWAY_ROWS * median_low(gaps) if gaps else 0,
        rise=rises.describe(losses, incident.step, incident.fault.normal) if is_rise else None,
        lr_scale=launch.lr_scale,
    )


def _losses(run: Run) -> list[Point]:
    curve = run.findings().curves.named.get("loss")
    return sorted(dict([*curve.overview, *curve.recent]).items()) if curve else []


def _ends_with_the_launch(incident: Incident) -> bool:
    rules = (stall.RULE.name, unreadable.RULE.name)
    return incident.fault.rule in rules or worth_going_back(incident)
