"""Keeps what is normal for a run's loss. Everything is a logarithm, so a difference is a ratio."""

from math import inf, log, sqrt
from statistics import median_high

from msgspec import Struct, field

from watcher.rules.roles import LOSS
from watcher.rules.series import WINDOW, Series, widest_noise

LEVEL_ROWS = 5  # the level is their median
# The best level is the median over this many steps, in no more rows than this.
BEST_STEPS, BEST_ROWS = 1000, 17
SMOOTH = log(1.03)  # a noise or a rise that is too small to matter

# Until the noise can be measured, it is guessed from how many steps a row is the mean of.
YOUNG_ROWS = 12
ONE_BATCH = log(50)  # how far one batch may lie above another

BLOWN_UP = log(5)  # no sawtooth is this high
# A margin is also so many times the rises that came and went harmlessly.
PRECEDENTS, HALF_LIFE_ROWS = 1.8, 400
MILD = log(2.7)  # two such spikes that heal within a window are this data's hard batches


class Noise(Struct, gc=False):
    """The noise of some rows. It is measured when first asked for, which for most is never."""

    rows: list[float] = []
    sigmas: tuple[float, float] | None = None

    def measured(self) -> tuple[float, float]:
        if self.sigmas is None:
            self.sigmas, self.rows = widest_noise(self.rows), []
        return self.sigmas


class Baseline(Series, kw_only=True):
    """Is fed with ordinary rows only, so that an outlier cannot vouch for itself.

    `best_step` is when the loss was last as low as its best.
    """

    due: int = 1  # the length of `values` at which to refresh
    first_gap: int = 0  # the steps of the first row, if fewer than its number
    median: float = inf  # of the latest rows
    noise_now: Noise = field(default_factory=lambda: Noise(sigmas=(0.0, 0.0)))
    starts_even: bool = False  # as at chance, where a classifier's batches are all alike
    best_doubt: float = 0.0  # how much higher the best may be, while it rests on the first rows
    noise_at_best: Noise = field(default_factory=lambda: Noise(sigmas=(inf, inf)))
    highest: float = 0.0  # how far above the best the level has been since
    window_level: float = -inf
    window_best: float = inf

    # Rises that came and went harmlessly: of a single row, and of the level.
    row_precedent: float = 0.0
    level_precedent: float = 0.0
    recurs_until: int = 0  # a count of rows

    @property
    def jitter(self) -> float:
        """The noise from row to row."""
        return self.noise_now.measured()[0]

    @property
    def sigma(self) -> float:
        """The noise with the swings of a few rows, such as a sawtooth's."""
        return self.noise_now.measured()[1]

    def refresh(self) -> None:
        values = self.values
        fade = 0.5 ** ((len(values) - self.settled) / HALF_LIFE_ROWS)
        young = len(values) < LEVEL_ROWS
        before, self.median = self.median, max(values) if young else self._held(LEVEL_ROWS)
        self.row_precedent *= fade
        self.level_precedent *= fade
        if (rise := self._passed_rise()) > self.row_precedent:
            self.row_precedent = rise
        self.settle()
        self.due = self.settled + self.stride()
        if young:
            if (early := max(values[-2:])) < self.best:
                self.best, self.best_step = early, self.steps[-1]
                # The first batches may be easy ones, and lie below the level.
                self.best_doubt = LOSS.jump.least / sqrt(self.steps_per_row())
            return
        if self.count == LEVEL_ROWS:
            self.starts_even = max(values) - min(values) < LOSS.creep.least
        self.noise_now = Noise(values.copy())
        self._refresh_best(rising=self.median > before)
        if self.settled == WINDOW:
            self.window_level = self._held(WINDOW)
            self.window_best = min(self.window_best, self.window_level)

    def steps_per_row(self) -> float:
        steps = self.steps
        if len(steps) == 1:
            return max(1, min(steps[0], self.first_gap or inf))
        return max(1, (steps[-1] - steps[0]) / (len(steps) - 1))

    def starts_late(self, first_gap: int) -> None:
        """Learn that the first row is not the mean of all the steps before it."""
        self.first_gap, self.best_doubt = first_gap, LOSS.jump.least / sqrt(first_gap)

    def normal(self) -> float:
        """Return the level, less any rise in the latest rows."""
        return min(self.median, self._held(BEST_ROWS))

    def jump_margin(self) -> float:
        """Return how far above the level one row may be."""
        margin = max(LOSS.jump.at(self.sigma), self._precedent())
        if self.count < YOUNG_ROWS:
            margin += (1 - self.count / YOUNG_ROWS) ** 2 * ONE_BATCH / sqrt(self.steps_per_row())
        return margin

    def step_margin(self) -> float:
        """Return how far above the level a row may be without beginning a lasting step."""
        if self.count < BEST_ROWS:
            return inf
        return max(LOSS.step.at(self.sigma), PRECEDENTS * self.level_precedent)

    def climb_margin(self) -> float:
        """Return how far above the best the level may be."""
        if self.count < LEVEL_ROWS:
            return inf
        # A climb passes for noise in `sigma`, and is often noisy itself.
        noise = self.jitter
        if self.count > YOUNG_ROWS:
            noise = min(2 * noise, self.sigma, self.noise_at_best.measured()[1])
        margin, precedent = LOSS.worsening.at(noise), self._precedent()
        if self.count > BEST_ROWS and not self.best_doubt:
            # A sawtooth has a large sigma, but by now the precedents show where its top is.
            margin = min(margin, max(BLOWN_UP, 1.5 * precedent))
        return max(margin, LOSS.worsening.least + self.best_doubt, precedent)

    def lasting_margin(self) -> float:
        """Return how far above the best a stretch of rows may all be. Lone rows excuse none."""
        if self.count <= BEST_ROWS or self.best_doubt:
            return inf
        return max(LOSS.step.at(self.sigma), PRECEDENTS * self.level_precedent)

    def window_margin(self) -> float:
        """Return the same for the median of a whole window, which is steadier than the level."""
        return max(LOSS.worsening.at(self.sigma / 2), self.level_precedent)

    def creep_margin(self) -> float:
        return max(
            LOSS.creep.at(self.jitter), LOSS.creep.least + self.best_doubt, self._precedent()
        )

    def step_before_rise(self) -> int:
        """Return the latest step whose loss was still ordinary, for a jump that comes next."""
        ordinary = self.normal() + 2 * self.jitter
        pairs = zip(reversed(self.steps), reversed(self.values), strict=True)
        return next(step for step, value in pairs if value <= ordinary)

    def recover(self, height: float) -> None:
        """Measure later trouble from where the loss is now, since a rise has healed."""
        if height < MILD:
            if self.count < self.recurs_until:
                self.row_precedent = max(self.row_precedent, height)
            self.recurs_until = self.count + WINDOW
        self.best, self.best_step, self.highest = self.median, self.steps[-1], 0.0
        self.best_doubt, self.window_best = 0.0, inf

    def _held(self, rows: int) -> float:
        return median_high(self.values[-rows:])

    def _precedent(self) -> float:
        return PRECEDENTS * max(self.row_precedent, self.level_precedent)

    def _passed_rise(self) -> float:
        """A high row is a precedent only once the loss is back, or a jump would excuse itself."""
        start = self.settled - LEVEL_ROWS
        if start < 1:
            return 0.0
        top = max(self.values[start:-LEVEL_ROWS])
        if top - self.median <= self.row_precedent:  # it can be no higher than this
            return 0.0
        before = median_high(self.values[max(0, start - LEVEL_ROWS) : start])
        return top - max(before, self.median)

    def _refresh_best(self, *, rising: bool) -> None:
        rows = min(self.settled // 2, int(BEST_STEPS / self.steps_per_row()), BEST_ROWS)
        held = self._held(max(rows, 3))
        if held < self.best + self.best_doubt:
            self.best, self.best_doubt = held, 0.0
        above = self.median - self.best if self.median > self.best else 0.0
        if self.highest - above > self.level_precedent:
            self.level_precedent = self.highest - above
        if above <= SMOOTH or (above <= LOSS.step.least and above <= self.jitter):  # at its best
            self.best_step = max(self.best_step, self.steps[-LEVEL_ROWS])
            self.highest = 0.0
            if self.gap(self.latest) < LOSS.worsening.least:  # else the level lags behind a jump
                self.noise_at_best = self.noise_now
        elif rising:  # and not just lagging behind a descent
            self.highest = max(self.highest, above)
