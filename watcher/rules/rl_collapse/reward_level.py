"""One reward over time: where it began, its best level, and how noisy it is."""

from itertools import pairwise
from math import inf, pi, sqrt
from statistics import median

from msgspec import Struct

# In blocks.
BRIEF, LOW_BLOCKS, BEST_BLOCKS, WINDOW = 3, 4, 8, 12
NOISE_BLOCKS = 64  # the noise is of about so many
SIGMA = sqrt(pi)  # of normal noise, in mean rises (or falls) a block
SIGMAS = 5.0  # the best level is a lucky one, and a long run gives noise many tries
DOUBT = 5  # a noise measured on so few blocks may be twice as large
NEAR_BEST = 0.1


class RewardLevel(Struct, array_like=True):
    recent: list[float] = []  # the mean of each block
    blocks: int = 0
    start: float = 0.0
    best: float = -inf
    good_step: int = 0  # the latest at which it was near the best
    noise: float = 0.0
    rises: float = 0.0  # the sum of the latest, from block to block
    falls: float = 0.0
    largest_fall: float = 0.0
    held: int = 0  # the most blocks in a row that were above half of the best
    holding: int = 0

    def add(self, step: int, value: float) -> None:
        recent = self.recent
        if recent:
            self._note_change(value - recent[-1])
        recent.append(value)
        del recent[:-WINDOW]
        self.blocks += 1
        level = sum(recent[-BEST_BLOCKS:]) / min(self.blocks, BEST_BLOCKS)
        if self.blocks <= LOW_BLOCKS:
            self.start = level
            if value > self.best / 2:  # else the first blocks are not one level
                self.best = level
        # The mean lags behind a reward that rises fast.
        self.best = max(self.best, level, min(recent[-BRIEF:]) - self.noise)
        if value >= self.best - max(NEAR_BEST * abs(self.best), self.noise):
            self.good_step = step
        self.holding = self.holding + 1 if value > self.best / 2 else 0
        self.held = max(self.held, self.holding)

    def _note_change(self, change: float) -> None:
        """Noise goes both ways, unlike a trend or the very fall that is looked for."""
        if self.blocks > NOISE_BLOCKS:
            fade = 1 - 1 / NOISE_BLOCKS
            self.rises *= fade
            self.falls *= fade
            self.largest_fall *= fade
        if change > 0:
            self.rises += change
        else:
            self.falls -= change
            self.largest_fall = max(self.largest_fall, -change)
        both_ways = min(self.rises, self.falls - self.largest_fall)
        self.noise = SIGMA * both_ways / min(max(self.blocks - 2, 1), NOISE_BLOCKS)

    @property
    def level(self) -> float:
        return median(self.recent[-LOW_BLOCKS:])

    def is_down(self, fall: float) -> bool:
        """Whether the latest block is this far below the best level, and beyond the noise."""
        return self.best - self.recent[-1] > max(fall, SIGMAS / 2 * self.noise)

    def stays_down(self, fall: float, deep_fall: float) -> bool:
        """A few blocks tell a deep fall, or one of a steady reward. Any other has to last."""
        if self.best - self.recent[-1] < fall / 2:
            return False
        changes = [later - earlier for earlier, later in pairwise(self.recent)]
        falls = sorted(-change for change in changes if change < 0)[:-1]
        both_ways = min(sum(change for change in changes if change > 0), sum(falls))
        lately = SIGMA * both_ways / max(len(changes) - 2, 1)
        noise = max(self.noise, lately) * (1 + DOUBT / self.blocks)
        for count, least, sigmas in (
            (BRIEF, deep_fall, SIGMAS),
            (LOW_BLOCKS, fall, 3 * SIGMAS),
            (WINDOW, fall, SIGMAS),
        ):
            if self.blocks > max(count, LOW_BLOCKS):
                latest = self.recent[-count:]
                error = noise * sqrt(1 / count + 1 / min(self.blocks - count, BEST_BLOCKS))
                if (
                    self.best - sum(latest) / count > max(least, sigmas * error)
                    and self.best - max(latest) > least / 2
                ):
                    return True
        return False

    def has_risen(self, sigmas: float) -> bool:
        latest = self.recent[-BEST_BLOCKS:]
        level = max(self.level, sum(latest) / len(latest))
        least = max(sigmas * self.noise * sqrt(2 / LOW_BLOCKS), NEAR_BEST / 2 * abs(self.start))
        return level - self.start > least
