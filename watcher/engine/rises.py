"""Describes a rise in the loss: how high it began, and whether the loss is coming down again."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from watcher.model.curve import Point
from watcher.model.restart import Rise

_FIRST_ROWS = 5  # of a rise, before the rate has had much effect on it
_FEWEST_ROWS = 6  # in which a fall can show
_NOISE_MARGIN = 2.0  # in standard errors, roughly
_STILL_LEARNED = 0.9  # below this share of its first loss, a model has kept some of its training
_WORTHWHILE_FALL = 0.05  # of the rise


def describe(losses: Sequence[Point], onset: int, normal: float | None) -> Rise:
    """Describe the rise at step `onset`, given all the run's losses and the level before it."""
    logs = [(step, math.log(loss)) for step, loss in losses if 0 < loss < math.inf]
    risen = [value for step, value in logs if step >= onset]
    if not (risen and normal and normal > 0):
        return Rise(height=0.0, is_recovering=False)
    base = math.log(normal)
    has_learned = median(risen[-_FIRST_ROWS:]) < logs[0][1] + math.log(_STILL_LEARNED)
    # A blow-up falls too, but only at first: it stays at the loss of an untrained model.
    is_recovering = _has_fallen(risen if has_learned else risen[len(risen) // 4 :], base)
    return Rise(height=max(risen[:_FIRST_ROWS]) - base, is_recovering=is_recovering)


def _has_fallen(values: Sequence[float], base: float) -> bool:
    """Return whether the values have come part of the way down to `base`, by more than noise."""
    if len(values) < _FEWEST_ROWS:
        return False
    third = len(values) // 3
    start = values[: min(third, _FIRST_ROWS)]
    first, last = median(start), median(values[-third:])
    noise = median(abs(later - earlier) for earlier, later in pairwise(values[-2 * third :]))
    margin = _NOISE_MARGIN * noise / math.sqrt(len(start))
    return first - last > max(margin, _WORTHWHILE_FALL * (first - base))
