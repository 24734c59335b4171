"""Finds the certain signs in training rows: no rate, no gradient, or losses that repeat."""

from math import log

from msgspec import Struct, field

from watcher.model.rows import Row
from watcher.rules.dead_loss import OVERFLOW_STEPS
from watcher.rules.not_learning import faults
from watcher.rules.profile import NEAR_ZERO
from watcher.rules.roles import GRADIENT, LEARNING_RATE, LOSS
from watcher.rules.series import WINDOW, Series, last_digit
from watcher.rules.signs import Signs

SHORT_RUN_STEPS = 15  # the least wait, where a run is too short to wait out a loss scaler
# ms-swift rounds to eight decimals, so a schedule reads 0 in these shares of the run.
WARM_UP, WIND_DOWN = 0.002, 0.15
SAME_LOSS = 2e-5  # relative; float32 sums differ in their last digits
NO_COINCIDENCE = 30.0  # nats: losses that come again are that unlikely to do so by chance


class Streak(Struct, gc=False):
    rows: int = 0
    first_step: int = 0
    from_start: bool = True
    passed: int = 0  # earlier streaks, which ended by themselves

    def take(self, step: int, *, holds: bool) -> None:
        if holds:
            self.first_step = self.first_step if self.rows else step
            self.rows += 1
        else:
            self.passed += self.rows > 0 and not self.from_start
            self.rows, self.from_start = 0, False

    def has_lasted(self, step: int, rows: int, max_steps: int | None) -> bool:
        return self.rows >= rows and step - self.first_step + 1 >= least_steps(max_steps)


class Standstill(Struct):
    rate: Streak = field(default_factory=Streak)
    gradient: Streak = field(default_factory=Streak)
    same_loss: Streak = field(default_factory=Streak)
    loss: float = 0.0  # which that streak repeats
    first_losses: set[float] = set()  # to four decimals
    again: Streak = field(default_factory=Streak)  # of rows with one of those
    surprise: float = 0.0  # of that streak

    def take_zeros(self, row: Row, max_steps: int | None, signs: Signs, *, learned: bool) -> None:
        """A figure that was always 0 in a run that learned is merely not measured."""
        rate, gradient, step = self.rate, self.gradient, row.step
        if row.learning_rate is not None:
            rate.take(step, holds=row.learning_rate == 0)
            if not rate.rows or (learned and rate.from_start):
                signs.take("rate", None)
            elif rate.has_lasted(step, LEARNING_RATE.stuck, max_steps) and (
                rate.from_start or not winds_down(rate.first_step, max_steps)
            ):
                signs.take("rate", faults.zero_rate(rate.first_step, from_start=rate.from_start))

        if row.grad_norm is not None and (row.grad_norm or self._should_have_gradient(row)):
            gradient.take(step, holds=row.grad_norm == 0)
            rows = GRADIENT.stuck * (1 if gradient.from_start else 2 + gradient.passed)
            if not gradient.rows or (learned and gradient.from_start):
                signs.take("gradient", None)
            elif gradient.has_lasted(step, min(rows, WINDOW), max_steps):
                rewarded = bool(row.rl and row.rl.spread)
                since, from_start = gradient.first_step, gradient.from_start
                fault = faults.zero_gradient(since, rewarded=rewarded, from_start=from_start)
                signs.take("gradient", fault)

    def take_loss(self, row: Row, loss: float, max_steps: int | None, signs: Signs) -> None:
        """Find one loss on every row. A tiny or coarsely rounded one repeats by itself."""
        streak = self.same_loss
        if loss < NEAR_ZERO or abs(loss - self.loss) > SAME_LOSS * loss:
            streak.rows, streak.first_step, self.loss = 1, row.step, loss
            if signs.told:
                signs.take("same loss", None, resolve_after=LEARNING_RATE.stuck)
            return
        streak.rows += 1
        is_coarse = last_digit(loss) > loss / 1000
        if streak.has_lasted(row.step, LOSS.stuck * (4 if is_coarse else 1), max_steps):
            preference = bool(row.rl and row.rl.margin) and abs(loss - log(2)) < NEAR_ZERO
            fault = faults.fixed_loss(loss, streak.first_step, preference=preference)
            signs.take("same loss", fault)

    def take_repeat(
        self, step: int, loss: float, logs: Series, max_steps: int | None, signs: Signs
    ) -> None:
        """Find batches that cost what they did an epoch ago, whatever their order."""
        known, again, rounded = self.first_losses, self.again, round(loss, 4)
        again.take(step, holds=rounded in known)
        if not again.rows:
            self.surprise = 0.0
            if logs.count <= WINDOW:
                known.add(rounded)
        elif self.same_loss.rows == 1 and rounded and not signs.shows("same epoch"):
            # The losses that could have come, against those that would pass for a repeat.
            possible = 2 * logs.noise * loss / last_digit(rounded)
            self.surprise += log(max(1.0, possible / len(known)))
            if self.surprise >= NO_COINCIDENCE and again.has_lasted(step, LOSS.stuck, max_steps):
                signs.take("same epoch", faults.repeated_losses(loss, again.first_step))

    def _should_have_gradient(self, row: Row) -> bool:
        keys = row.rl
        if not (keys and keys.reward):
            return row.loss is None or abs(row.loss) > NEAR_ZERO  # an easy batch has none
        # Equal rewards give none, and the norm is of one step while the spread is of many.
        tied, spread = row.values.get(keys.tied or "", 0), row.values.get(keys.spread or "", 1)
        return self.gradient.from_start and tied < 0.5 and spread > 0


def least_steps(max_steps: int | None) -> float:
    if not max_steps:
        return OVERFLOW_STEPS
    return max(min(OVERFLOW_STEPS, max_steps / 4), SHORT_RUN_STEPS, WARM_UP * max_steps)


def winds_down(step: int, max_steps: int | None) -> bool:
    return bool(max_steps and step >= (1 - WIND_DOWN) * max_steps)
