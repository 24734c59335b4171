"""What is normal for a run's loss. Everything is a logarithm, so a difference is a ratio."""

from math import inf, log, sqrt
from operator import sub
from statistics import median_high

from msgspec import Struct

WINDOW = 64  # rows that the noise is measured over
LEVEL_ROWS = 5  # the level is their median
# The floor is the best median over this many steps, in no more rows than this.
FLOOR_STEPS, FLOOR_ROWS = 1000, 17
AT_FLOOR = log(1.03), log(1.12)  # one sigma above the floor is still on it, within these limits

# Until the noise can be measured, it is guessed from how many steps a row is the mean of.
YOUNG_ROWS = 12
ONE_BATCH = log(50)  # how far one batch may lie above another
EASY_START = log(1.4)  # how far the first batches may lie below the level
EVEN = log(1.08)  # at chance, a classifier's batches are all alike

# A margin is the largest of: a least ratio, so many sigmas, and so many times what passed before.
MIN_SPIKE, SPIKE_SIGMAS = log(1.35), 5.4
MIN_CLIMB, CLIMB_SIGMAS = log(1.5), 4.5
MIN_CREEP, CREEP_SIGMAS = log(1.08), 8.0  # so only a very smooth curve can creep
BLOWN_UP = log(5)  # no sawtooth is this high
WINDOW_SIGMAS = 2.0  # the median of a whole window is steadier than the level
PRECEDENTS, HALF_LIFE_ROWS = 1.8, 400
MILD, RECURRING_ROWS = log(2.7), 100  # two such spikes that heal are this data's hard batches


class Baseline(Struct):
    """Fed with ordinary rows only, so that an outlier cannot vouch for itself."""

    logs: list[float] = []
    steps: list[int] = []
    count: int = 0  # rows that the figures below rest on
    counted: int = 0  # how many of `logs` are among them
    due: int = 1  # the length of `logs` at which to refresh

    level: float = inf
    jitter: float = 0.0  # a sigma from row to row, with the trend taken out
    starts_even: bool = False  # the first rows differ by less than `EVEN`
    floor: float = inf  # the best level that was held for a while
    floor_doubt: float = 0.0  # how much higher it may be, while it rests on the first rows
    floor_step: int = 0  # when the loss was last that low
    floor_sigma: float = inf  # the noise as it was then
    highest: float = 0.0  # how far above the floor the level has been since

    # Rises that came and went harmlessly: of a single row, and of the level.
    row_precedent: float = 0.0
    level_precedent: float = 0.0
    recurs_until: int = 0  # a count of rows

    spike_margin: float = inf
    climb_margin: float = inf
    creep_margin: float = inf
    window_margin: float = inf
    window_level: float = -inf
    window_floor: float = inf

    def add(self, step: int, value: float) -> None:
        self.logs.append(value)
        self.steps.append(step)

    def refresh(self) -> None:
        logs = self.logs
        fresh = len(logs) - self.counted
        self.count += fresh
        fade = 0.5 ** (fresh / HALF_LIFE_ROWS)
        young = len(logs) < LEVEL_ROWS
        before, self.level = self.level, max(logs) if young else median_high(logs[-LEVEL_ROWS:])
        self.row_precedent = max(self.row_precedent * fade, self._passed_rise())
        self.level_precedent *= fade

        del logs[:-WINDOW], self.steps[:-WINDOW]
        self.counted = len(logs)
        self.due = self.counted + min(1 + self.count // 128, WINDOW)  # long runs change slowly

        sigma = 0.0
        if young:
            if (early := max(logs[-2:])) < self.floor:
                self.floor, self.floor_step = early, self.steps[-1]
                self.floor_doubt = EASY_START / sqrt(self.steps_per_row())
        else:
            self.jitter, sigma = _noise(logs)
            self._refresh_floor(sigma, rising=self.level > before)
            self._refresh_climb_margins(sigma)
        self.spike_margin = max(
            MIN_SPIKE,
            SPIKE_SIGMAS * sigma,
            PRECEDENTS * max(self.row_precedent, self.level_precedent),
        )
        if self.count == LEVEL_ROWS:
            self.starts_even = max(logs) - min(logs) < EVEN
        if self.count < YOUNG_ROWS:
            unknown = (1 - self.count / YOUNG_ROWS) ** 2
            self.spike_margin += unknown * ONE_BATCH / sqrt(self.steps_per_row())

    def steps_per_row(self) -> float:
        steps = self.steps
        return max(1, (steps[-1] - steps[0]) / (len(steps) - 1) if steps[1:] else steps[0])

    def normal(self) -> float:
        """The level, less any rise in the latest rows."""
        return min(self.level, median_high(self.logs[-FLOOR_ROWS:]))

    def step_before_rise(self) -> int:
        """The latest step whose loss was still ordinary, for a spike that follows `logs`."""
        if self.level - self.floor > MIN_CLIMB / 2 and self.floor_step >= self.steps[0]:
            return self.floor_step
        ordinary = self.normal() + 2 * self.jitter
        pairs = zip(reversed(self.steps), reversed(self.logs), strict=True)
        return next(step for step, value in pairs if value <= ordinary)

    def recover(self, height: float) -> None:
        """After a rise has healed, later trouble is measured from where the loss is now."""
        if height < MILD:
            if self.count < self.recurs_until:
                self.row_precedent = max(self.row_precedent, height)
            self.recurs_until = self.count + RECURRING_ROWS
        self.floor, self.floor_step, self.highest = self.level, self.steps[-1], 0.0
        self.floor_doubt, self.window_floor = 0.0, inf

    def _passed_rise(self) -> float:
        """A high row is a precedent only once the loss is back, or a jump would excuse itself."""
        start = self.counted - LEVEL_ROWS
        if start < 1:
            return 0.0
        before = median_high(self.logs[max(0, start - LEVEL_ROWS) : start])
        return max(self.logs[start:-LEVEL_ROWS]) - max(before, self.level)

    def _refresh_floor(self, sigma: float, *, rising: bool) -> None:
        rows = min(self.counted // 2, int(FLOOR_STEPS / self.steps_per_row()), FLOOR_ROWS)
        held = median_high(self.logs[-max(rows, 3) :])
        if held < self.floor + self.floor_doubt:
            self.floor, self.floor_doubt = held, 0.0
        above = max(0.0, self.level - self.floor)
        self.level_precedent = max(self.level_precedent, self.highest - above)
        if above <= min(max(self.jitter, AT_FLOOR[0]), AT_FLOOR[1]):
            self.floor_step = max(self.floor_step, self.steps[-LEVEL_ROWS])
            self.highest = 0.0
            if self.logs[-1] < self.floor + MIN_CLIMB:  # else the level lags behind a jump
                self.floor_sigma = sigma
        elif rising:  # and not just lagging behind a descent
            self.highest = max(self.highest, above)

    def _refresh_climb_margins(self, sigma: float) -> None:
        precedent = PRECEDENTS * max(self.row_precedent, self.level_precedent)
        noise = CLIMB_SIGMAS * self.jitter
        # A climb passes for noise in `sigma`, and is often noisy itself.
        if self.count > YOUNG_ROWS:
            noise = min(2 * noise, CLIMB_SIGMAS * min(sigma, self.floor_sigma))
        if self.count > FLOOR_ROWS and not self.floor_doubt:
            # A sawtooth has a large sigma, but by now the precedents show where its top is.
            noise = min(noise, max(BLOWN_UP, 1.5 * precedent))
        self.climb_margin = max(MIN_CLIMB + self.floor_doubt, noise, precedent)
        self.creep_margin = max(MIN_CREEP + self.floor_doubt, CREEP_SIGMAS * self.jitter, precedent)
        if self.counted == WINDOW:
            self.window_level = median_high(self.logs)
            self.window_floor = min(self.window_floor, self.window_level)
            self.window_margin = max(MIN_CLIMB, WINDOW_SIGMAS * sigma, self.level_precedent)


def _noise(logs: list[float]) -> tuple[float, float]:
    """Sigmas that a descent, a drop or a few outliers hardly move: from row to row, and in all.

    Bends show too little where neighbouring rows are alike, and rises over a few rows show too
    little during a descent. For independent normal noise, the 75th percentile of |a - 2b + c|
    is 2.82 sigmas, and the 85th of a - b is 1.47.
    """
    slopes = list(map(sub, logs[1:], logs))
    bends = sorted(map(abs, map(sub, slopes[1:], slopes)))
    rises = sorted(map(sub, logs[LEVEL_ROWS - 1 :], logs))
    small_sample = 1 + (8 / len(logs)) ** 2
    jitter = small_sample * bends[(len(bends) - 1) * 3 // 4] / 2.82
    return jitter, max(jitter, small_sample * rises[(len(rises) - 1) * 17 // 20] / 1.47)
