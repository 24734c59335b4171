"""Decides whether `watcher run` launches its command again, and from where. Pure.

The rule is that the user ends with no less than they would have had without watcher. Where the
evidence does not show that, the answer is a reason to leave the job and its files alone.
"""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from watcher.model.job import ON_PURPOSE
from watcher.model.restart import (
    Launch,
    Reason,
    Restart,
    RestartPlan,
    RestartState,
    Setback,
    Trouble,
)
from watcher.model.snapshot import Checkpoint

# Of one cause, with no new checkpoint in between. The second may be chance, or a rate that is
# still too high.
FAILURES_WITHOUT_PROGRESS = 3
MOST_SKIPS = 3
_PATIENCE_AT_SAME_STEP = 5
_PASSING_ERRORS = ("Connect", "Timeout", "HTTP", "OSError", "Dist")  # in the name of the class
_NO_MORE_TRIES = (Reason.USED_UP, Reason.NO_PROGRESS, Reason.SAME_STEP, Reason.NOT_THE_DATA)
_LOWER_RISE = 0.5  # a rise that a lower rate has cut to this share of its height was the rate's


class RestartEvidence(Struct, frozen=True, kw_only=True):
    setback: Setback
    launch: Launch
    good: Checkpoint | None = None  # the newest sound one
    has_later: bool = False  # checkpoints that are newer than that
    training_over: bool = False  # the run's files show its end


def decide(evidence: RestartEvidence) -> RestartPlan | Reason:
    """Return how to launch the command again, or why not to."""
    return (
        _not_wanted(evidence)
        or _not_broken(evidence)
        or _not_safe(evidence)
        or _after_the_same_rise(evidence)
        or _will_repeat(evidence)
        or _out_of_tries(evidence)
        or _plan(evidence)
    )


def would_heal(launch: Launch) -> bool:
    """Return whether a fault in the weights would now be answered with a restart."""
    is_unsafe = launch.several_nodes or launch.in_sweep or launch.unsaved_stage or launch.moved_on
    is_unsafe |= launch.keeps_its_best and not launch.policy.resume_with
    has_tries = launch.restarts_used < launch.policy.restarts
    return launch.running and launch.resumable and has_tries and not is_unsafe


def ends_job(setback: Setback, reason: Reason) -> bool:
    """Return whether to end a job that is not restarted.

    A hung one can come to nothing. One with bad weights may yet go on to another trial or stage.
    """
    return setback.trouble is Trouble.HUNG and reason in _NO_MORE_TRIES


def stops_training(setback: Setback, reason: Reason) -> bool:
    """Return whether to have a dead training stop, so that its script goes on with what follows."""
    return setback.is_nan and reason in (*_NO_MORE_TRIES, Reason.TRIAL)


def rules_out_the_rate(setback: Setback, earlier: Sequence[Restart]) -> bool:
    """Return whether the fault has come back at one step, in a way that the rate cannot explain."""
    same = _same_faults(setback, earlier)
    was_cut = any(each.plan.lr_scale < each.setback.lr_scale for each in same)
    return bool(same) and (was_cut or not (setback.rise or setback.after_rise))


def patience_at(step: int, earlier: Sequence[Restart]) -> int:
    """Return how many times the usual wait makes a hang at this step.

    A silence that has come back at one step may be a long wait that the script means.
    """
    hangs = (each.setback for each in earlier if each.setback.trouble is Trouble.HUNG)
    return _PATIENCE_AT_SAME_STEP if any(each.step == step for each in hangs) else 1


def drop_budget(max_steps: int) -> int:
    """Return how many updates one launch may drop: one in a hundred, within bounds."""
    return min(max(10, max_steps // 100), 100)


def _not_wanted(evidence: RestartEvidence) -> Reason | None:
    launch = evidence.launch
    if not launch.policy.restarts:
        return Reason.NOT_ASKED
    if launch.on_purpose or evidence.setback.fault.cause in ON_PURPOSE:
        return Reason.ON_PURPOSE
    if launch.earlier and launch.earlier[-1].state is RestartState.FAILED:
        return Reason.FAILED
    return None


def _not_broken(evidence: RestartEvidence) -> Reason | None:
    """Find a reason to think that the job still works."""
    setback, launch = evidence.setback, evidence.launch
    if launch.running and not setback.harms_weights and launch.life != "none":
        # Its last sign of life can come a little after its last step.
        return Reason.UNDECIDED if launch.life == "fading" else Reason.SHOWS_LIFE
    if setback.rise and setback.rise.is_recovering and not _same_rises(evidence):
        return Reason.RECOVERING
    return None


def _not_safe(evidence: RestartEvidence) -> Reason | None:
    """Find a way in which a relaunch could destroy work, or reach the wrong run."""
    setback, launch, policy = evidence.setback, evidence.launch, evidence.launch.policy
    if launch.several_nodes:
        return Reason.SEVERAL_NODES
    if launch.plan_refused:
        return Reason.PLAN_REFUSED
    if evidence.training_over and not setback.harms_weights:
        return Reason.TRAINING_OVER
    if launch.moved_on:
        return Reason.MOVED_ON
    if launch.is_trial or (launch.in_sweep and setback.harms_weights):
        return Reason.TRIAL
    if launch.unsaved_stage:
        return Reason.EARLIER_TRAINING
    if launch.keeps_its_best and not policy.resume_with:
        return Reason.WOULD_LOSE_BEST
    if launch.resumable or launch.only_loading:
        # Weights that the script saves by itself would be replaced by those of an earlier step.
        return Reason.WOULD_OVERWRITE if launch.other_work and not evidence.good else None
    if not policy.resume_with:
        return Reason.CANNOT_RESUME
    if not evidence.good and (policy.names_checkpoint or setback.harms_weights):
        return Reason.NO_CHECKPOINT_TO_NAME
    takes_the_newest = setback.harms_weights and not policy.names_checkpoint
    return Reason.WOULD_RESUME_HARM if takes_the_newest and evidence.has_later else None


def _after_the_same_rise(evidence: RestartEvidence) -> RestartPlan | Reason | None:
    """Plan for a rise that came back. It is in the data, so the run gets its rate back."""
    same = _same_rises(evidence)
    if not same:
        return None
    scale = same[0].setback.lr_scale
    if evidence.setback.lr_scale < scale and not any(each.plan.restores_rate for each in same):
        return replace(_plan(evidence), lr_scale=scale, restores_rate=True)
    return Reason.SAME_RISE


def _same_rises(evidence: RestartEvidence) -> list[Restart]:
    """Return the earlier restarts that were for this very rise in the loss."""
    rise = evidence.setback.rise
    return [
        each
        for each in _same_faults(evidence.setback, evidence.launch.earlier)
        if rise and each.setback.rise and rise.height >= _LOWER_RISE * each.setback.rise.height
    ]


def _same_faults(setback: Setback, earlier: Sequence[Restart]) -> list[Restart]:
    """Return the earlier restarts that were for the same kind of fault, at the same step."""

    def is_same(other: Setback) -> bool:
        if (other.trouble, other.fault.cause) != (setback.trouble, setback.fault.cause):
            return False
        if setback.onset is None or other.onset is None:
            return setback.onset == other.onset
        return abs(setback.onset - other.onset) <= setback.leeway

    return [each for each in earlier if is_same(each.setback)]


def _will_repeat(evidence: RestartEvidence) -> Reason | None:
    """Find evidence that a relaunch would end just as this launch did."""
    setback, launch, plan = evidence.setback, evidence.launch, _plan(evidence)
    same = _same_faults(setback, launch.earlier)
    if setback.trouble is Trouble.DIVERGED:
        may_differ = launch.resumable and (evidence.good or plan.lr_scale < setback.lr_scale)
        return None if may_differ else Reason.WOULD_DIVERGE_AGAIN
    if setback.trouble is Trouble.NON_FINITE:
        if any(each.plan.lr_scale < each.setback.lr_scale for each in same):
            return Reason.SAME_STEP
        if plan.lr_scale < setback.lr_scale:
            return None
        if launch.over_budget_from is not None:
            return Reason.NOT_THE_DATA
        return Reason.SAME_STEP if same else None
    if setback.fault.cause == "gpu_memory" and setback.in_step:
        skipped = _last_plan(launch).skip_steps
        is_next = (setback.onset or 0) - 1 in skipped
        return Reason.NOT_THE_DATA if is_next or (same and len(skipped) >= MOST_SKIPS) else None
    failure = launch.outcome and launch.outcome.failure
    error = launch.error or (failure.evidence if failure and not failure.second_hand else None)
    may_pass = not error or any(word in error for word in _PASSING_ERRORS)
    is_same_error = any(each.setback.fault.evidence == setback.fault.evidence for each in same)
    if setback.fault.cause == "exception" and is_same_error and not may_pass:
        return Reason.SAME_ERROR
    return None


def _out_of_tries(evidence: RestartEvidence) -> Reason | None:
    launch = evidence.launch
    if _failures_without_progress(evidence) >= FAILURES_WITHOUT_PROGRESS:
        return Reason.NO_PROGRESS
    return Reason.USED_UP if launch.restarts_used >= launch.policy.restarts else None


def _failures_without_progress(evidence: RestartEvidence) -> int:
    """Count the failures of the present cause since the run last got further."""
    failures = [(each.setback, each.plan) for each in evidence.launch.earlier]
    furthest, skipped = -1, 0
    causes: list[str | None] = []
    for setback, plan in [*failures, (evidence.setback, _plan(evidence))]:
        if plan.step > furthest or len(plan.skip_steps) > skipped:
            furthest, skipped, causes = max(plan.step, furthest), len(plan.skip_steps), []
        # Too high a rate shows now as divergence, now as NaN.
        causes.append("weights" if setback.harms_weights else setback.fault.cause)
    return causes.count(causes[-1])


def _plan(evidence: RestartEvidence) -> RestartPlan:
    """Return the mildest plan that has not failed yet. What earlier plans changed stays so."""
    setback, launch, last = evidence.setback, evidence.launch, _last_plan(evidence.launch)
    is_nan = setback.is_nan
    # NaN out of the blue is more often one batch than the rate, so dropping it is tried first.
    drops_first = is_nan and launch.can_drop and not (last.drops_updates or setback.after_rise)
    may_cut = launch.resumable and not launch.compares_rates
    cuts = (is_nan or setback.rise) and may_cut and not drops_first
    return RestartPlan(
        checkpoint=evidence.good,
        lr_scale=setback.lr_scale * ((cuts and launch.policy.lr_scale) or 1),
        drops_updates=last.drops_updates or (is_nan and launch.can_drop),
        skip_steps=(*last.skip_steps, *_step_to_skip(setback, launch)),
        by_words=not (launch.resumable or launch.only_loading),
    )


def _step_to_skip(setback: Setback, launch: Launch) -> tuple[int, ...]:
    """Return the step whose batch has run out of memory twice.

    If the run's first step does, it is the model that does not fit.
    """
    is_a_batch = setback.in_step and setback.fault.cause == "gpu_memory" and launch.can_drop
    if is_a_batch and setback.onset and setback.onset > 1 and _same_faults(setback, launch.earlier):
        return (setback.onset,)
    return ()


def _last_plan(launch: Launch) -> RestartPlan:
    """Return the plan that the present training runs under."""
    return launch.earlier[-1].plan if launch.earlier else RestartPlan()


class ResumeRequest(Struct, frozen=True, kw_only=True):
    """What `--resume` and `--lr-scale` ask for."""

    step: int | None = None  # of the checkpoint that is named, if one is
    lr_scale: float | None = None


class ResumePlan(Struct, frozen=True, kw_only=True):
    step: int | None  # `None` is the newest sound checkpoint
    lr_scale: float | None  # `None` keeps the checkpoint's own


def decide_resume(
    request: ResumeRequest, last: ResumeRequest | None, *, lr_scale: float, is_broken: bool
) -> ResumePlan:
    """Return where `--resume` takes a run up, and at what share of the script's rate.

    `last` is the request that was last carried out on this run, and `lr_scale` was last in force.
    A scheduler repeats a command at each requeue, and the work done since must stay. So the same
    request goes on from the newest sound checkpoint, and cuts again only if the run broke again.
    """
    step = None if request == last else request.step
    if request.lr_scale is None:
        return ResumePlan(step=step, lr_scale=lr_scale if lr_scale < 1 else None)
    if is_broken and request.lr_scale < 1:
        return ResumePlan(step=step, lr_scale=lr_scale * request.lr_scale)
    is_repeat = last is not None and last.lr_scale == request.lr_scale and request.lr_scale < 1
    return ResumePlan(
        step=step, lr_scale=min(lr_scale, request.lr_scale) if is_repeat else request.lr_scale
    )
