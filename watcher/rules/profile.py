"""Says what kind of run this is, so that the rules agree on what its loss means."""

from math import inf, isfinite, log

from msgspec import Struct

from watcher.model.rows import Row

NEAR_ZERO = 0.01


class Profile(Struct):
    """Each rule keeps its own, since a shared one would be ahead of the row being judged."""

    first_loss: float | None = None
    first_step: int = 0
    first_gap: int = 0  # steps from the first loss to the second
    policy: bool = False  # as in GRPO, the loss wanders about zero and measures no progress
    rewarded: bool = False  # a reward is logged; PPO can log one beside a loss that falls
    preference: bool = False  # DPO and its kin
    rate: float = 0.0  # the latest learning rate
    top_rate: float = 0.0
    warming_up: bool = False

    def take_loss(self, row: Row, loss: float) -> None:
        """Take at least the first two losses, and any that is below zero."""
        if self.first_loss is None:
            self.first_loss, self.first_step = loss if isfinite(loss) else 0.0, row.step
            if keys := row.rl:
                sampled = bool(keys.spread or keys.kl or keys.entropy or keys.cut_off)
                self.rewarded, self.preference = bool(keys.reward), bool(keys.margin)
                self.policy = self.rewarded and (sampled or abs(loss) < NEAR_ZERO)
        elif not self.first_gap:
            self.first_gap = max(1, row.step - self.first_step)
        # Arithmetic alone can take a loss that is positive by design a little below zero.
        if -inf < loss < -max(self.first_loss, 0.0) / 10_000:
            self.policy = True

    def take_rate(self, rate: float | None) -> None:
        if rate is not None:
            self.warming_up, self.rate = rate > self.rate, rate
            if rate > self.top_rate:
                self.top_rate = rate

    @property
    def starts_late(self) -> bool:
        """Whether the log lacks the start of the run, as after a resume or a rotation."""
        return self.first_step > 2 * self.first_gap > 0

    @property
    def untrained(self) -> float:
        """The loss before any learning. If that was not seen, it is at least a coin toss's."""
        first = abs(self.first_loss or 0.0)
        return max(first, log(2)) if self.starts_late else first

    @property
    def near_zero(self) -> float:
        """Below this a run has converged. It is less if the loss was small from the start."""
        # Trainer 4 rounds to four decimals, so it is never under a few units of the last.
        return min(max(0.0005, self.untrained / 10), NEAR_ZERO) if self.untrained else NEAR_ZERO

    @property
    def vanishing(self) -> float:
        """Below this most examples are learned, and a few hard ones make up the loss."""
        return max(self.near_zero, min(self.untrained / 10, 3 * NEAR_ZERO))

    def length(self, step: int, max_steps: int | None) -> float:
        """Return the steps of the whole run: as logged, or by how far the rate has decayed."""
        if max_steps:
            return max_steps
        decayed = 1 - self.rate / self.top_rate if 0 < self.rate < self.top_rate < inf else 0.0
        return step / decayed if decayed else inf
