"""High rows that come of the data, not of the training. Values are logarithms."""

from math import log

from watcher.rules.loss_baseline import MIN_SPIKE, Baseline
from watcher.rules.loss_episode import LENGTH_GROUP_STEPS, unlog
from watcher.rules.loss_kind import vanishing

# A classifier starts at chance: ln 2 or ln 3 if it has few classes, and else with even rows.
FEW_CLASSES, MANY_CLASSES = (0.5, 1.2), log(100)
LEARNED = 0.8  # of the first loss; below it, one wrong example is most of a batch's loss
HARD_BATCH = 1.5  # the most that this adds to one step
SMALL_BATCH_JITTER = 0.025  # smoother means come of batches too large for one example to matter


def may_be_hard_batch(baseline: Baseline, first_loss: float, value: float, level: float) -> bool:
    steps, normal = baseline.steps_per_row(), unlog(level)
    if steps > 1 and baseline.jitter < SMALL_BATCH_JITTER:
        return False
    least, most = FEW_CLASSES
    classifies = least < first_loss < (MANY_CLASSES if baseline.starts_even else most)
    has_learned = normal < (LEARNED * first_loss if classifies else vanishing(first_loss))
    return has_learned and (unlog(value) - normal) * steps < HARD_BATCH


def may_begin_tooth(baseline: Baseline, step: int, value: float) -> bool:
    """Whether the loss is only back at its start, where the first length group can end.

    Several GPUs share a group, which makes it half as long or less.
    """
    before = baseline.steps[-1]
    group_ends = before <= LENGTH_GROUP_STEPS / 2 or before <= LENGTH_GROUP_STEPS < step
    return group_ends and value < max(baseline.logs) + MIN_SPIKE


def epoch_allowance(before: float | None, now: float | None, margin: float) -> float:
    """An epoch can end on its leftover batches, and begin with the longest examples."""
    if before is None or now is None or not 0 < now - before < 0.25:
        return 0.0  # with only a few rows to an epoch, too many rows would be excused
    return min(log(2), 1.5 * margin) if before % 1 == 0 or now // 1 > before // 1 else 0.0
