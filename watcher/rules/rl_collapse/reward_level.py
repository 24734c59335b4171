"""Follows one reward over time, in the means of blocks of steps."""

from watcher.rules.roles import REWARD
from watcher.rules.series import Margin, Series

BRIEF, LOW_BLOCKS, BEST_BLOCKS, LONG = 3, 4, 8, 12  # in blocks
NEAR_BEST = 0.1


class RewardLevel(Series, kw_only=True):
    sign: int = -1
    span: int = BEST_BLOCKS
    good_step: int = 0  # the latest at which it was near the best
    onset_step: int | None = None  # of the block after that
    held: int = 0  # the most blocks in a row that were above half of the best
    holding: int = 0

    @property
    def now(self) -> float:
        return sorted(self.values[-BRIEF:])[min(self.count, BRIEF) // 2]

    def take(self, step: int, value: float) -> None:
        self.add(step, value)
        if self.count <= LOW_BLOCKS and value > self.best / 2:
            self.best = self.level  # the first blocks are one level, and no best each
        if (briefly := min(self.values[-BRIEF:])) > self.best:  # the mean lags behind a fast rise
            self.best = max(self.best, briefly - self.noise)
        gap = self.gap(value)
        if gap <= NEAR_BEST * abs(self.best) or gap <= self.noise:
            self.good_step, self.onset_step = step, None
        else:
            self.onset_step = self.onset_step or step
        self.holding = self.holding + 1 if value > self.best / 2 else 0
        self.held = max(self.held, self.holding)

    def is_down(self, fall: float) -> bool:
        """Return whether the latest block is this far below the best, and beyond the noise."""
        gap = self.gap(self.latest)
        return gap > fall and gap > REWARD.worsening.sigmas / 2 * self.noise

    def stays_down(self, fall: float, deep_fall: float) -> bool:
        """A few blocks tell a deep fall, or one of a steady reward. Any other has to last."""
        sigmas = REWARD.worsening.sigmas
        return self.count > LOW_BLOCKS and (
            self.has_worsened(BRIEF, deep_fall, sigmas)
            or self.has_worsened(LOW_BLOCKS, fall, 3 * sigmas)
            or self.has_worsened(LONG, fall, sigmas)
        )

    def has_risen(self, sureness: float = 1.0) -> bool:
        least, sigmas = REWARD.progress.least, REWARD.progress.sigmas
        return self.has_improved(Margin(least, sureness * sigmas), abs(self.start))
