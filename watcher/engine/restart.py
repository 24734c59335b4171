"""Decides whether `watcher run` launches its command again, and from where. Pure.

The rule is that the user ends with no less than they would have had without watcher. Where the
evidence does not show that, the answer is a reason to leave the job and its files alone.
"""

from collections.abc import Sequence

from msgspec import Struct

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
_LOWER_RISE = 0.5  # a rise that a lower rate has cut to this share of its height was the rate's


class RestartEvidence(Struct, frozen=True, kw_only=True):
    setback: Setback
    launch: Launch
    good: Checkpoint | None = None  # the newest sound one
    training_over: bool = False  # the run's files show its end


def decide(evidence: RestartEvidence) -> RestartPlan | Reason:
    """Return how to launch the command again, or why not to."""
    return (
        _not_wanted(evidence)
        or _not_broken(evidence)
        or _not_safe(evidence)
        or _after_the_same_rise(evidence)
        or _not_useful(evidence)
        or _plan(evidence)
    )


def ends_job(setback: Setback, reason: Reason) -> bool:
    """Return whether to end a job that is not restarted.

    A hung one can come to nothing. One with bad weights may yet go on to another trial or stage.
    """
    return setback.trouble is Trouble.HUNG and reason in (Reason.USED_UP, Reason.NO_PROGRESS)


def restarts_used(earlier: Sequence[Restart]) -> int:
    return sum(not each.plan.restores_rate for each in earlier)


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
    if launch.is_trial:
        return Reason.TRIAL
    if launch.earlier_trainings:
        return Reason.EARLIER_TRAINING
    if launch.resumable or launch.only_loading:
        # Weights that the script saves by itself would be replaced by those of an earlier step.
        return Reason.WOULD_OVERWRITE if launch.other_work and not evidence.good else None
    if not policy.resume_with:
        return Reason.CANNOT_RESUME
    if not evidence.good and (policy.names_checkpoint or setback.harms_weights):
        return Reason.NO_CHECKPOINT_TO_NAME
    return None


def _after_the_same_rise(evidence: RestartEvidence) -> RestartPlan | Reason | None:
    """A rise that a restart did not prevent is in the data, so the run gets its rate back."""
    same = _same_rises(evidence)
    if not same:
        return None
    scale = same[0].setback.lr_scale
    if evidence.setback.lr_scale < scale and not any(each.plan.restores_rate for each in same):
        return RestartPlan(checkpoint=evidence.good, lr_scale=scale, restores_rate=True)
    return Reason.SAME_RISE


def _same_rises(evidence: RestartEvidence) -> list[Restart]:
    """Return the earlier restarts that were for this very rise in the loss."""
    setback = evidence.setback
    return [
        each
        for each in evidence.launch.earlier
        if setback.rise
        and each.setback.rise
        and _at_the_same_step(setback, each.setback)
        and setback.rise.height >= _LOWER_RISE * each.setback.rise.height
    ]


def _at_the_same_step(setback: Setback, earlier: Setback) -> bool:
    if setback.onset is None or earlier.onset is None:
        return False
    return abs(setback.onset - earlier.onset) <= setback.leeway


def _not_useful(evidence: RestartEvidence) -> Reason | None:
    setback, launch = evidence.setback, evidence.launch
    if setback.trouble is Trouble.DIVERGED and not (evidence.good or launch.policy.lr_scale):
        return Reason.WOULD_DIVERGE_AGAIN
    if _failures_without_progress(evidence) >= FAILURES_WITHOUT_PROGRESS:
        return Reason.NO_PROGRESS
    if restarts_used(launch.earlier) >= launch.policy.restarts:
        return Reason.USED_UP
    return None


def _failures_without_progress(evidence: RestartEvidence) -> int:
    """Count the failures of the present cause since the run last got a further checkpoint."""
    failures = [(each.setback, each.plan.step) for each in evidence.launch.earlier]
    failures.append((evidence.setback, evidence.good.step if evidence.good else 0))
    furthest = -1
    causes: list[str | None] = []
    for setback, good_step in failures:
        if good_step > furthest:
            furthest, causes = good_step, []
        # Too high a rate shows now as divergence, now as NaN.
        causes.append("weights" if setback.harms_weights else setback.fault.cause)
    return causes.count(causes[-1])


def _plan(evidence: RestartEvidence) -> RestartPlan:
    setback, launch = evidence.setback, evidence.launch
    cut = launch.policy.lr_scale if setback.harms_weights and launch.resumable else None
    by_words = not (launch.resumable or launch.only_loading)
    return RestartPlan(
        checkpoint=evidence.good, lr_scale=setback.lr_scale * (cut or 1), by_words=by_words
    )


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
