"""What is normal for a run's loss. Everything is a logarithm, so a difference is a ratio."""

from math import inf, log, sqrt
from operator import sub

from msgspec import Struct

WINDOW = 64  # rows that the noise is measured over
LEVEL_ROWS = 5
FLOOR_ROWS = 17  # the stretch that has to be low to set the best level
SWAY_ROWS = 4
YOUNG_ROWS, YOUNG_MARGIN = 12, log(4)  # an extra margin, gone once the noise can be measured
NOISY_STEPS = 25  # a mean over more steps has less batch noise, and needs less of that margin
SMALL_SAMPLE = 3.0  # noise measured on this many rows may be only half the truth
HALF_LIFE = 400  # rows, of a precedent

# A margin is the largest of: a least ratio, so many sigmas, and so many times what passed before.
MIN_SPIKE = log(1.35)
SPIKE_SIGMAS = 5.5
MIN_CLIMB = log(1.5)
CLIMB_SIGMAS = 4.5
DRIFT_SIGMAS = 2.0
PRECEDENTS = 1.8

AT_FLOOR = log(1.03), log(1.12)  # one sigma above the floor is still on it, within these limits

# For independent normal noise: the 75th percentile of |a - 2b + c|, and the 85th of a - b.
_BEND_PER_SIGMA, _SWAY_PER_SIGMA = 2.82, 1.47


def median(values: list[float]) -> float:
    return sorted(values)[len(values) // 2]


class Baseline(Struct):
    """Fed with ordinary rows only, so that an outlier cannot vouch for itself."""

    logs: list[float] = []
    steps: list[int] = []
    count: int = 0  # rows that the figures below rest on
    kept: int = 0  # how many of `logs` are among them
    due: int = 1  # the length of `logs` at which to refresh

    level: float = inf
    jitter: float = 0.0  # a sigma from row to row, with the trend taken out
    peak: float = 0.0  # the furthest that a row has lately stood above the rows on both sides
    spike_margin: float = inf

    floor: float = inf  # the best level that was held for a while
    floor_step: int = 0  # when the loss was last that low
    floor_jitter: float = 0.0  # as it was then, because a climb is often noisy itself
    swelling: float = 0.0  # the furthest that the level has risen since
    swell: float = 0.0  # the furthest that it has lately risen and come back
    climb_margin: float = inf

    # The same over the whole window, which shows a rise that hides in wide batch noise.
    broad_floor: float = inf
    broad_floor_step: int = 0
    drift: float = 0.0  # how far the window's median is above `broad_floor`
    drift_margin: float = inf

    def refresh(self) -> None:
        logs = self.logs
        fresh = len(logs) - self.kept
        self.count += fresh
        fade = 0.5 ** (fresh / HALF_LIFE)
        self.level = median(logs[-LEVEL_ROWS:])
        self.peak = max(self.peak * fade, self._settled_peak())
        self.swell *= fade

        del logs[:-WINDOW], self.steps[:-WINDOW]
        self.kept = len(logs)
        self.due = self.kept + min(1 + self.count // 128, WINDOW // 2)  # long runs change slowly

        sway = 0.0
        if self.kept >= max(LEVEL_ROWS, SWAY_ROWS + 1):
            self.jitter, sway = _noise(logs)
            self._refresh_floor()
        if self.kept == WINDOW:
            self._refresh_drift(max(self.jitter, sway))
        doubt = YOUNG_MARGIN * max(0.0, 1 - self.count / YOUNG_ROWS)
        if doubt:
            doubt *= sqrt(NOISY_STEPS / max(NOISY_STEPS, self.steps_per_row()))
        swells = PRECEDENTS * self.swell
        self.spike_margin = doubt + max(
            MIN_SPIKE, SPIKE_SIGMAS * max(self.jitter, sway), PRECEDENTS * self.peak, swells
        )
        self.climb_margin = doubt + max(
            MIN_CLIMB, CLIMB_SIGMAS * min(self.jitter, self.floor_jitter), swells
        )

    def steps_per_row(self) -> float:
        """Zero until there are two rows: a log need not begin at the first step."""
        return (self.steps[-1] - self.steps[0]) / max(1, len(self.steps) - 1)

    def normal(self) -> float:
        """The level, less any creep in the latest rows."""
        return min(self.level, median(self.logs[-FLOOR_ROWS:]))

    def step_before_rise(self) -> int:
        """The latest step whose loss was still ordinary, for a spike that follows `logs`."""
        if self.level - self.floor > MIN_CLIMB / 2 and self.floor_step >= self.steps[0]:
            return self.floor_step
        ordinary = self.normal() + 2 * self.jitter
        pairs = zip(reversed(self.steps), reversed(self.logs), strict=True)
        return next(step for step, value in pairs if value <= ordinary)

    def get_used_to(self, height: float, lasted: bool) -> None:
        """Take a rise that was reported as a precedent after all."""
        self.peak = max(self.peak, height)
        if lasted:
            self.swell = max(self.swell, height)

    def forget_floor(self) -> None:
        """After a recovery, later trouble is measured from where the loss is now."""
        self.floor, self.floor_step, self.swelling = self.level, self.steps[-1], 0.0
        self.broad_floor, self.drift = inf, 0.0

    def _settled_peak(self) -> float:
        """A high row is a precedent only once the loss is back, or a jump would excuse itself."""
        start = self.kept - LEVEL_ROWS
        if start < 1:
            return 0.0
        before = median(self.logs[max(0, start - LEVEL_ROWS) : start])
        return max(self.logs[start:-LEVEL_ROWS]) - max(before, self.level)

    def _refresh_floor(self) -> None:
        held = median(self.logs[-min(max(self.kept // 2, LEVEL_ROWS), FLOOR_ROWS) :])
        self.floor = min(self.floor, held)
        above = self.level - self.floor
        if above > min(max(self.jitter, AT_FLOOR[0]), AT_FLOOR[1]):
            self.swelling = max(self.swelling, above)
        else:
            self.floor_step, self.floor_jitter = self.steps[-LEVEL_ROWS], self.jitter
            self.swell, self.swelling = max(self.swell, self.swelling), 0.0

    def _refresh_drift(self, sigma: float) -> None:
        broad = median(self.logs)
        self.broad_floor = min(self.broad_floor, broad)
        self.drift = broad - self.broad_floor
        self.drift_margin = max(MIN_CLIMB, DRIFT_SIGMAS * sigma)
        if self.drift <= self.drift_margin / 5:
            self.broad_floor_step = self.steps[WINDOW // 2]


def _noise(logs: list[float]) -> tuple[float, float]:
    """Two sigmas that a descent, a drop or a few outliers hardly move.

    The first, from bends, is too low where neighbouring rows are alike.
    The second, from rises over a few rows, is too low during a descent.
    """
    slopes = list(map(sub, logs[1:], logs))
    bends = sorted(map(abs, map(sub, slopes[1:], slopes)))
    sways = sorted(map(sub, logs[SWAY_ROWS:], logs))
    caution = 1 + SMALL_SAMPLE / len(logs)
    return (
        caution * bends[(len(bends) - 1) * 3 // 4] / _BEND_PER_SIGMA,
        caution * sways[(len(sways) - 1) * 17 // 20] / _SWAY_PER_SIGMA,
    )
