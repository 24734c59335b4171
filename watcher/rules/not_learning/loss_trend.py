"""Whether a loss has fallen from where it began, beyond its own noise."""

from math import log, pi, sqrt

from msgspec import Struct

MAX_BLOCKS = 32
SAME_LOSS = 2e-5  # relative; float32 sums differ in their last digits
SIGMA = sqrt(pi) / 2  # of normal noise, in mean jumps from one row to the next

# A language model that guesses scores the logarithm of its vocabulary: 8,000 to 400,000 tokens.
VOCABULARY_LOSS = (9.0, 13.0)
CLASS_COUNTS = (2, 3, 4, 5, 10)
NEAR_CHANCE = 0.03
STEADY = 0.05  # noise from row to row; guessing costs much the same on any batch


class LossTrend(Struct):
    rows: int = 0
    total: float = 0.0
    latest: float = 0.0
    jumps: float = 0.0  # the sum of the changes from row to row
    largest_jump: float = 0.0
    starts: list[float] = []  # the mean of the first 1, 2, 4... rows
    totals: list[float] = []  # `total` at the end of each block
    width: int = 1  # rows in a block

    def add(self, loss: float) -> bool:
        """Returns whether a block has ended, which is when the answers below change."""
        if self.rows:
            jump = abs(loss - self.latest)
            self.jumps += jump
            if jump > self.largest_jump:
                self.largest_jump = jump
        self.latest = loss
        self.total += loss
        self.rows += 1
        if self.rows % self.width:
            return False
        if self.rows.bit_count() == 1:
            self.starts.append(self.total / self.rows)
        self.totals.append(self.total)
        if len(self.totals) == MAX_BLOCKS:
            self.totals, self.width = self.totals[1::2], self.width * 2
        return True

    def add_if_ordinary(self, loss: float | None) -> bool:
        """The short way, for a loss that ends no block and is not much like the one before."""
        if loss is None or (self.rows + 1) % self.width == 0:
            return False
        jump = abs(loss - self.latest)
        if not 0 < SAME_LOSS * loss < jump <= self.largest_jump:
            return False
        self.jumps += jump
        self.latest = loss
        self.total += loss
        self.rows += 1
        return True

    @property
    def start(self) -> float:
        """Over about the first eighth of the rows."""
        return self.starts[max(0, len(self.starts) - 4)]

    @property
    def level(self) -> float:
        """Over the latest third of the rows."""
        return self._mean(len(self.totals) - self._third, len(self.totals))

    @property
    def noise(self) -> float:
        """The largest jump is left out: it may be the very fall that is looked for."""
        return SIGMA * (self.jumps - self.largest_jump) / max(self.rows - 2, 1)

    def has_fallen(self, share: float, sigmas: float) -> bool:
        """By this share and this many standard errors, from the start or from a hump after it."""
        blocks, third = len(self.totals), self._third
        if blocks < 2:
            return False
        level, noise, recent = self.level, self.noise, third * self.width
        earlier = [(mean, 2**n) for n, mean in enumerate(self.starts) if 2**n <= self.rows / 2]
        earlier.append((self._mean(blocks - 2 * third, blocks - third), recent))
        return any(
            mean - level > max(share * mean, sigmas * noise * sqrt(1 / rows + 1 / recent))
            for mean, rows in earlier
        )

    def is_within(self, share: float, sigmas: float) -> bool:
        """Whether the rows are enough to rule out a fall by this share."""
        error = self.noise * sqrt(2 / (self._third * self.width))
        fall = max(0.0, self._mean(0, self._third) - self.level)
        return self._is_steady and fall + sigmas * error < share * self.level

    def guesses_tokens(self) -> bool:
        low, high = VOCABULARY_LOSS
        return low < self.level < high and self._is_steady

    def guessed_classes(self) -> int | None:
        """The number of classes for which this is the loss of a guess."""
        level = self.level
        near = (count for count in CLASS_COUNTS if abs(level / log(count) - 1) < NEAR_CHANCE)
        return next(near, None) if self._is_steady else None

    @property
    def _is_steady(self) -> bool:
        return self.noise < STEADY * self.level

    @property
    def _third(self) -> int:
        return max(1, len(self.totals) // 3)

    def _mean(self, first: int, end: int) -> float:
        before = self.totals[first - 1] if first else 0.0
        return (self.totals[end - 1] - before) / ((end - first) * self.width)
