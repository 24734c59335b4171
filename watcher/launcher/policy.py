"""Whether to launch again. Pure."""

from collections.abc import Sequence
from enum import Enum

from msgspec import Struct

from watcher.model.incident import Fault

# Of one cause, with no new checkpoint in between. The second may be chance, or a rate that is
# still too high.
FAILURES_WITHOUT_PROGRESS = 3
ON_PURPOSE = ("cancelled", "time_limit", "preempted")
ENDED_ON_PURPOSE = "a person or the scheduler ended it"


class Trouble(Enum):
    DIED = "died"
    HUNG = "hung"
    NON_FINITE = "non-finite"
    DIVERGED = "diverged"


class Setback(Struct, frozen=True, kw_only=True):
    """What went wrong with one launch."""

    trouble: Trouble
    fault: Fault
    step: int | None = None  # the last that was seen; `None` before training began
    good_step: int = 0  # of the checkpoint to go back to
    obstacle: str | None = None  # why no restart would be safe

    @property
    def harms_weights(self) -> bool:
        return self.trouble in (Trouble.NON_FINITE, Trouble.DIVERGED)


def refusal(
    setback: Setback, earlier: Sequence[Setback], restarts: int, lr_scale: float | None = None
) -> str | None:
    """Why the command is not launched again, or `None` if it is."""
    if setback.fault.cause in ON_PURPOSE:
        return ENDED_ON_PURPOSE
    if setback.obstacle:
        return setback.obstacle
    if setback.trouble is Trouble.DIVERGED and not (setback.good_step or lr_scale):
        return "there is no good checkpoint, and without --lr-scale it would all happen again"
    if _repeats([*earlier, setback]) >= FAILURES_WITHOUT_PROGRESS:
        return f"the same happened {FAILURES_WITHOUT_PROGRESS} times with no progress"
    if len(earlier) >= restarts:
        return f"--restarts {restarts} is used up"
    return None


def ends_job(setback: Setback, refused: str | None) -> bool:
    """With no restart to follow, only a job that can come to nothing is ended."""
    hands_off = setback.obstacle or setback.fault.cause in ON_PURPOSE
    return not (refused and (hands_off or setback.trouble is Trouble.DIVERGED))


def next_scale(setback: Setback, in_force: float, lr_scale: float | None) -> float:
    return in_force * lr_scale if lr_scale and setback.harms_weights else in_force


def _repeats(setbacks: Sequence[Setback]) -> int:
    furthest = -1
    causes: list[str | None] = []
    for each in setbacks:
        if each.good_step > furthest:
            furthest, causes = each.good_step, []
        # Too high a rate shows now as divergence, now as NaN.
        causes.append("weights" if each.harms_weights else each.fault.cause)
    return causes.count(causes[-1])
