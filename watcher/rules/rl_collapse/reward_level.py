"""One reward over time: where it began, its best level, and how noisy it is."""

from math import inf, sqrt

from msgspec import Struct

WINDOW = 12  # blocks that are remembered
LOW_BLOCKS = 4  # that must all be low
BEST_BLOCKS = 8  # a level is the mean of so many
NOISE_BLOCKS = 64  # the noise is of about so many
SIGMA = sqrt(3.1416) / 2  # of normal noise, in mean jumps from one block to the next
SIGMAS = 4.5  # the best level is a lucky one, and a long run gives noise many tries
DOUBT = 5  # a noise measured on so few jumps may be twice as large
NEAR_BEST = 0.1


class RewardLevel(Struct, array_like=True):
    recent: list[float] = []  # the mean of each block
    blocks: int = 0
    start: float = 0.0
    best: float = -inf
    good_step: int = 0  # the latest at which it was near the best
    jumps: float = 0.0  # the sum of the latest changes from block to block
    largest_jump: float = 0.0

    def add(self, step: int, value: float) -> None:
        recent = self.recent
        if recent:
            if self.blocks > NOISE_BLOCKS:
                self.jumps *= 1 - 1 / NOISE_BLOCKS
                self.largest_jump *= 1 - 1 / NOISE_BLOCKS
            jump = abs(value - recent[-1])
            self.jumps += jump
            if jump > self.largest_jump:
                self.largest_jump = jump
        recent.append(value)
        del recent[:-WINDOW]
        self.blocks += 1
        if self.blocks <= LOW_BLOCKS:
            self.start = sum(recent) / self.blocks
        level = sum(recent[-BEST_BLOCKS:]) / min(self.blocks, BEST_BLOCKS)
        if level > self.best or (self.blocks <= BEST_BLOCKS and not self._has_dropped(value)):
            self.best = level
        if value >= self.best - max(NEAR_BEST * abs(self.best), self.noise):
            self.good_step = step

    def _has_dropped(self, value: float) -> bool:
        """If not, the first few blocks are one level, and their mean is a fairer best."""
        return self.best - value > SIGMAS * self.noise

    @property
    def level(self) -> float:
        latest = sorted(self.recent[-LOW_BLOCKS:])
        return (latest[len(latest) // 2] + latest[(len(latest) - 1) // 2]) / 2

    @property
    def noise(self) -> float:
        """The largest jump is left out: it may be the very fall that is looked for."""
        return SIGMA * (self.jumps - self.largest_jump) / min(max(self.blocks - 2, 1), NOISE_BLOCKS)

    def is_down(self, fall: float) -> bool:
        """Whether the latest block is this far below the best level, and beyond the noise."""
        return self.best - self.recent[-1] > max(fall, SIGMAS / 2 * self.noise)

    def stays_down(self, fall: float) -> bool:
        """A noisier reward takes more blocks to tell."""
        if self.best - self.recent[-1] < fall / 2:
            return False
        noise = self.noise * (1 + DOUBT / self.blocks)
        for count in (LOW_BLOCKS, WINDOW):
            if self.blocks > count:
                latest = self.recent[-count:]
                error = noise * sqrt(1 / count + 1 / min(self.blocks - count, BEST_BLOCKS))
                if (
                    self.best - sum(latest) / count > max(fall, SIGMAS * error)
                    and self.best - max(latest) > fall / 2
                ):
                    return True
        return False

    def has_risen(self, sigmas: float) -> bool:
        latest = self.recent[-BEST_BLOCKS:]
        level = max(self.level, sum(latest) / len(latest))
        least = max(sigmas * self.noise * sqrt(2 / LOW_BLOCKS), NEAR_BEST / 2 * abs(self.start))
        return level - self.start > least
