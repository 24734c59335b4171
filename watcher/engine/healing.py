"""The part of `step` for a run whose command `watcher run` has launched. Pure.

It gathers the evidence for `restart.decide`, and settles the restart and the alert together.
"""

import math
from itertools import pairwise
from statistics import median_low

from msgspec.structs import replace

from watcher.checkpoints.last_good import newest_sound, worth_going_back
from watcher.engine import restart, rises
from watcher.engine.ledger import Entry
from watcher.engine.run import Run
from watcher.model.codec import unpack
from watcher.model.curve import Point
from watcher.model.incident import Incident, Severity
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
from watcher.model.snapshot import Ending
from watcher.rules import loss, non_finite, stall, unreadable
from watcher.rules.catalog import starts_actions

_LEEWAY_ROWS = 2
_PATIENCE_WHILE_ALIVE = 5  # times the wait for a stall; a job can also print errors for ever
_RECOVERING = "The data may have turned harder here. If that is meant, there is nothing to do."
_NEITHER = "It began at the same step again, so look at what the script does there."
_NOT_THE_RATE = (
    "It came back at the same step, so it is the data or the code, and not the learning rate."
    " Look at that step's batch, and at what the script does there."
)


def is_at_work(run: Run, launch: Launch, overdue: float, now: float) -> bool:
    """Return whether a job that is overdue by so many seconds is better not called stalled yet."""
    limit = now - run.timer.alive_at - overdue
    is_alive = launch.running and launch.life == "alive" and not launch.outcome
    return is_alive and overdue < (_PATIENCE_WHILE_ALIVE - 1) * limit


def recorded_restarts(run: Run) -> list[Restart]:
    """Return the restarts that a `watcher run` has noted in the run's folder."""
    try:
        return unpack(run.seen.restart_log, list[Restart]) if run.seen.restart_log else []
    except ValueError:
        return []


def take_launch(run: Run, launch: Launch, now: float) -> None:
    """Note what has come of the run's restarts, and an exit that its files do not show."""
    seen, outcome = run.seen, launch.outcome
    if outcome and not (outcome.failure or seen.ending) and run.has_folder:
        is_early = seen.process is not None and seen.step < (seen.max_steps or 0)
        run.seen = replace(seen, ending=Ending.STOPPED_EARLY if is_early else Ending.FINISHED)
    news = [each for each in launch.earlier if each not in run.restarts]
    begun = {each.at for each in launch.earlier}
    waiting = [e for e in run.restarts if e.state is RestartState.DECIDED and e.at not in begun]
    run.restarts = [*launch.earlier, *waiting]
    if any(each.state is RestartState.NEVER_BEGAN for each in news):
        for entry in run.ledger.open_entries():  # the relaunch has a cause of its own
            if entry.incident.fault.rule == stall.RULE.name:
                run.ledger.drop(entry, "the command was launched again", run.seen.step, now)


def respond(run: Run, launch: Launch | None, now: float) -> JobAction | None:
    """Decide about the run's worst trouble, and mark the incidents that a restart answers."""
    action = _decide(run, launch, now) if launch and not run.is_replaced else None
    began_at = launch.began_at if launch and launch.began_at else -1
    run.will_restart = bool(launch and restart.would_heal(launch))
    for entry in run.ledger.entries:
        if launch and launch.in_sweep and entry.dropped:
            entry.superseded = True  # the next trial in the same folder is no recovery
        elif entry.incident.is_open:
            is_over = run.is_replaced and _ends_with_the_launch(entry.incident)
            entry.superseded = (
                is_over or _is_told_spike(run, entry.incident) or _is_mended(run, launch, entry)
            )
        elif entry.from_rows and not entry.told and (entry.incident.end_step or 0) <= began_at:
            entry.done = True  # it was over before this launch
    for entry in run.ledger.open_entries() if run.continued_in else []:
        run.ledger.drop(entry, f"the run goes on in {run.continued_in}", run.seen.step, now)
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
    good = newest_sound(run.resumable, run.incidents) or launch.checkpoint_elsewhere
    has_later = any(good is None or each.step > good.step for each in run.checkpoints)
    evidence = restart.RestartEvidence(
        setback=setback, launch=launch, good=good, has_later=has_later, training_over=run.ended
    )
    decision = restart.decide(evidence)
    if isinstance(decision, RestartPlan):
        entry.not_restarted, run.ledger.finish_told = None, False
        run.restarts = [*run.restarts, _restart(run, launch, setback, decision, now)]
        return run.restarts[-1]
    if decision is Reason.FAILED and entry.not_restarted is not decision:
        entry.tell_again()
    entry.not_restarted = decision
    entry.stops_training |= restart.stops_training(setback, decision) and launch.running
    was_tried = decision is not Reason.FAILED
    if was_tried and setback.harms_weights and restart.rules_out_the_rate(setback, launch.earlier):
        advice = _NEITHER if decision is Reason.NOT_THE_DATA else _NOT_THE_RATE
        entry.incident.fault = replace(setback.fault, advice=advice, lower_rate=False)
    elif decision is Reason.RECOVERING:
        entry.incident.fault = replace(setback.fault, advice=_RECOVERING, lower_rate=False)
    if launch.running and not entry.ended_the_job and restart.ends_job(setback, decision):
        entry.ended_the_job = True
        entry.tell_again()
        return EndJob(setback)
    return None


def _restart(run: Run, launch: Launch, setback: Setback, plan: RestartPlan, now: float) -> Restart:
    return Restart(
        run=run.path,
        at=now,
        number=launch.restarts_used + (not plan.restores_rate),
        allowed=launch.policy.restarts,
        setback=setback,
        plan=plan,
        picks_its_own=plan.by_words and not launch.policy.names_checkpoint,
        replaced=run.seen.process.launch if run.seen.process else None,
    )


def _trouble(run: Run, launch: Launch) -> tuple[Entry, Trouble] | None:
    """Return the incident that calls for a restart. Bad weights explain a death that follows."""
    found = {
        trouble: entry
        for entry in run.ledger.open_entries()
        if not (entry.dismissed or _is_mended(run, launch, entry))
        and (trouble := _kind_of(entry.incident))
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
    # The log shows a fault some steps late, and the job may have named the very step.
    exact = {Trouble.NON_FINITE: launch.over_budget_from, Trouble.DIED: launch.failed_step}
    onset = exact.get(trouble) or incident.step
    rising = [each for each in run.incidents if each.is_open and each.key == loss.RISE]
    return Setback(
        trouble=trouble,
        fault=incident.fault,
        step=max(run.seen.step, (launch.failed_step or 0) - 1) if has_begun else None,
        onset=onset if has_begun else None,
        leeway=_LEEWAY_ROWS * median_low(gaps) if gaps else 0,
        rise=rises.describe(losses, incident.step, incident.fault.normal) if is_rise else None,
        after_rise=any(each.step < onset for each in rising),
        in_step=trouble is Trouble.DIED and launch.failed_step is not None,
        lr_scale=launch.lr_scale,
    )


def _losses(run: Run) -> list[Point]:
    curve = run.findings().curves.named.get("loss")
    return sorted(dict([*curve.overview, *curve.recent]).items()) if curve else []


def _ends_with_the_launch(incident: Incident) -> bool:
    rules = (stall.RULE.name, unreadable.RULE.name)
    return incident.fault.rule in rules or worth_going_back(incident)


def _is_told_spike(run: Run, incident: Incident) -> bool:
    """Return whether a spike is only the start of a rise that a restart has already told of."""
    if incident.key != loss.RISE or incident.fault.severity is Severity.CRITICAL:
        return False
    told = (each.setback for each in run.restarts if each.setback.rise)
    return any(abs((each.onset or 0) - incident.step) <= each.leeway for each in told)


def _is_mended(run: Run, launch: Launch | None, entry: Entry) -> bool:
    """Return whether a NaN is that of an earlier launch, whose rows the relaunch logs on from."""
    if entry.incident.key != non_finite.NAME:
        return False
    is_old = any(each.plan.by_words and entry.opened_at <= each.at for each in run.restarts)
    until, latest = launch.old_step if launch else 0, _losses(run)[-1:] if is_old else []
    return any(math.isfinite(value) or step <= until for step, value in latest)
