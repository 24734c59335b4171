"""What is normal for a run's loss. Everything is a logarithm, so a difference is a ratio."""

from math import inf, log
from operator import sub

from msgspec import Struct

WINDOW = 64  # rows that the noise is measured over
LEVEL_ROWS = 5
RECENT_ROWS = 9  # the stretch that has to be high for a climb
FLOOR_ROWS = 15  # the stretch that has to be low to set the best level
YOUNG_ROWS = 12  # until then the noise is mostly a guess
YOUNG_MARGIN = log(4)

MIN_SPIKE = log(1.35)
SPIKE_SIGMAS = 6.0
SPIKE_PRECEDENTS = 1.8
MIN_CLIMB = log(1.45)
CLIMB_SIGMAS = 4.0
CLIMB_PRECEDENTS = 1.2
PRECEDENT_HALF_LIFE = 400  # rows

_BEND_PER_SIGMA = 2.82  # upper quartile of |a - 2b + c| for independent normal noise


def median(values: list[float]) -> float:
    return sorted(values)[len(values) // 2]


class Baseline(Struct):
    """Fed with ordinary rows only, so that an outlier cannot vouch for itself."""

    logs: list[float] = []
    steps: list[int] = []
    count: int = 0  # rows that the figures below rest on
    kept: int = 0  # how many of `logs` are among them
    level: float = inf
    sigma: float = 0.0  # row-to-row noise, with the trend taken out
    precedent: float = 0.0  # the furthest that an ordinary row has lately risen above the level
    floor: float = inf  # the best level that was held for a while
    floor_step: int = 0  # when the loss was last about that low

    @property
    def due(self) -> int:
        """The length of `logs` at which to refresh: every row at first, less often later."""
        return self.kept + min(1 + self.count // 128, 24)

    @property
    def spike_margin(self) -> float:
        usual = max(MIN_SPIKE, SPIKE_SIGMAS * self.sigma, SPIKE_PRECEDENTS * self.precedent)
        return max(usual, 0) + YOUNG_MARGIN * max(0, 1 - self.count / YOUNG_ROWS)

    @property
    def climb_margin(self) -> float:
        return max(MIN_CLIMB, CLIMB_SIGMAS * self.sigma, CLIMB_PRECEDENTS * self.precedent)

    def refresh(self) -> None:
        logs, steps = self.logs, self.steps
        fresh = logs[self.kept :]
        self.count += len(fresh)
        faded = self.precedent * 0.5 ** (len(fresh) / PRECEDENT_HALF_LIFE)
        self.precedent = max(faded, max(fresh) - self.level)
        del logs[:-WINDOW], steps[:-WINDOW]
        self.kept = len(logs)
        self.level = median(logs[-LEVEL_ROWS:])
        if self.kept > 3:
            slopes = list(map(sub, logs[1:], logs))
            bends = sorted(map(abs, map(sub, slopes[1:], slopes)))
            self.sigma = bends[(len(bends) - 1) * 3 // 4] / _BEND_PER_SIGMA
        if self.kept >= RECENT_ROWS:
            self.floor = min(self.floor, median(logs[-min(FLOOR_ROWS, self.kept // 2) :]))
            if self.level <= self.floor + max(self.sigma, MIN_CLIMB / 10):
                self.floor_step = steps[-LEVEL_ROWS]

    def step_before_rise(self) -> int:
        """The latest step whose loss was still ordinary, for a spike that follows `logs`."""
        if self.level - self.floor > self.climb_margin / 2:
            return self.floor_step
        ordinary = min(self.level, median(self.logs[-FLOOR_ROWS:])) + 2 * self.sigma
        pairs = zip(reversed(self.steps), reversed(self.logs), strict=True)
        return next(step for step, value in pairs if value <= ordinary)
