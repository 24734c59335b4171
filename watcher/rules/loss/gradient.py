"""Finds a gradient norm that grows by orders of magnitude, which clipping hides in the loss."""

from math import exp, inf, log
from statistics import median_high

from msgspec import Struct

from watcher.model.incident import Fault, Severity
from watcher.model.text import number
from watcher.rules.loss.episode import CALM_ROWS, DIVERGENCE, LASTING_ROWS, LENGTH_GROUP_STEPS
from watcher.rules.roles import GRADIENT

GROWN = exp(GRADIENT.worsening.least)  # times the usual norm
# A converged run has a tiny norm, and hard batches bring back an ordinary one.
LEAST_USUAL = 0.1
RAISED = 5.0  # times the usual norm: from here the growth is dated
MAX_BLOCK = 128  # rows


class GradientGrowth(Struct):
    """The usual norm is the geometric mean of the medians of blocks of rows."""

    block: list[float] = []
    block_size: int = 3
    blocks: int = 0
    log_sum: float = 0.0
    usual: float = inf
    usual_step: int = 0  # when the norm was last about that
    high_rows: int = 0  # each lower row takes two off
    high_since: int = 0  # a step
    calm_rows: int = 0
    is_open: bool = False

    def limit(self) -> float:
        """Return the norm below which a row is ordinary, and belongs in `block`."""
        return 0.0 if self.high_rows or self.is_open else GROWN * self.usual

    def close_block(self, step: int) -> None:
        level = max(median_high(self.block), LEAST_USUAL)
        self.block.clear()
        if level < RAISED * self.usual:
            self.usual_step = step
        self.blocks += 1
        self.log_sum += log(level)
        self.usual = exp(self.log_sum / self.blocks)
        self.block_size = min(3 + self.blocks // 8, MAX_BLOCK)

    def take(self, step: int, norm: float) -> bool:
        """Takes a finite norm that is not ordinary, and says whether `is_open` has changed."""
        if self.is_open:
            self.calm_rows = self.calm_rows + 1 if norm < GROWN / RAISED * self.usual else 0
            self.is_open = self.calm_rows < 2 * CALM_ROWS
            return not self.is_open
        if not self.high_rows:
            self.high_since = step
        self.high_rows = max(0, self.high_rows + (1 if norm >= GROWN * self.usual else -2))
        lasted = step - self.high_since >= LENGTH_GROUP_STEPS
        if self.high_rows >= LASTING_ROWS and lasted and norm >= GROWN * self.usual:
            self.is_open, self.high_rows, self.calm_rows = True, 0, 0
        return self.is_open

    def fault(self, norm: float) -> Fault:
        usual = f"about {number(self.usual)}{' or less' * (self.usual < 1.01 * LEAST_USUAL)}"
        return Fault(
            rule=DIVERGENCE,
            severity=Severity.WARNING,
            message=f"Gradient norm has grown to {number(norm)} and stayed up; {usual} was normal.",
            metric="grad_norm",
            value=norm,
            normal=self.usual,
            good_step=self.usual_step,
            onset_step=self.high_since,
            advice="Training is unstable, and the loss often follows. Use bf16 rather than fp16.",
            lower_rate=True,
            headline="gradients exploding",
        )
