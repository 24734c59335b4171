"""Tells whether training is alive, from its loss and gradient norm.

The Trainer's NaN filter is on by default, so a dead run logs a loss of exactly 0.0, not NaN.
So do a masked batch, a converged run and GRPO, which are all alive.
"""

from math import inf, isfinite

from msgspec import Struct, field
from msgspec.structs import replace

from watcher.model.incident import Fault, Severity
from watcher.model.rows import Row
from watcher.model.text import number
from watcher.rules.profile import NEAR_ZERO, Profile

CONFIRMING_ROWS = 3
MASKED_STEPS = 4  # this many fully masked batches in a row can be chance
RECENT_ROWS = 20  # that show how low the loss was before it became zero
CONVERGED_ROWS = 5  # so many of them near zero are its level, and no dip
CLIFF = 0.002  # a loss that holds above this is too far from zero to be rounded to it
EASY_STEPS = 100  # near zero, a stretch of easy batches can be this long
OVERFLOW_ROWS, OVERFLOW_STEPS = 4, 40  # by then a loss scaler has halved its way down from 2**32

_NAN_ADVICE = "The usual causes are too high a learning rate, and fp16: use bf16 where you can."
_ZERO_ADVICE = (
    "Check that the labels are not all masked or cut off. Otherwise this is a hidden NaN: "
    "set logging_nan_inf_filter=False to see it, and use bf16 rather than fp16."
)


class DeadLossDetector(Struct):
    profile: Profile = field(default_factory=Profile)
    has_gradient: bool = False
    sound_step: int = 0  # the latest row with a credible loss and gradient
    earlier_step: int = 0  # the sound row before that
    nonzero_step: int = 0
    onset_step: int | None = None  # of the first row since the latest sound one
    rows_since_tiny: int = RECENT_ROWS
    recent: list[float] = []  # the latest losses, from one near zero on; a streak of zeros is one
    tiny_steps: int = 0  # in a row, up to the latest loss that was not zero
    had_gradient: bool = False  # at that loss; some set-ups always log a norm of 0
    converged: bool = False  # which explains the present zeros
    zero_rows: int = 0  # in a row, up to now
    passing_zero_rows: int = 0  # the longest such streak that proved harmless
    bad_gradients: int = 0  # in a row, up to now
    first_bad_gradient: int = 0  # its step

    @property
    def zero_is_honest(self) -> bool:
        return self.profile.policy or self.converged

    @property
    def in_doubt(self) -> bool:
        return bool(self.bad_gradients or (self.zero_rows and not self.zero_is_honest))

    @property
    def good_step(self) -> int:
        """The window in which NaN began logs a finite loss; only its gradient gives it away."""
        one_step_windows = self.sound_step - self.earlier_step == 1
        return self.sound_step if self.has_gradient or one_step_windows else self.earlier_step

    def limit(self) -> float:
        """Return the loss above which a row of finite numbers can only be sound."""
        if self.bad_gradients or not self.profile.first_gap:
            return inf
        if self.profile.policy:
            return -inf
        return inf if self.zero_rows or self.recent else self.profile.vanishing

    def take(self, row: Row, loss: float) -> Fault | None:
        """Return the fault, if this row shows training to be dead."""
        self.profile.take_loss(row, loss)
        self._count_gradient(row)
        if self.profile.policy:
            self.zero_rows = self.zero_rows + 1 if loss == 0 and self.bad_gradients else 0
        else:
            self._count_zero(row, loss)
        if self.in_doubt or not isfinite(loss):
            self.onset_step = self.onset_step or row.step
        if fault := self._diagnose(row, loss):
            return replace(fault, onset_step=self.onset_step)
        if not self.in_doubt:
            self.onset_step = None
            self.earlier_step, self.sound_step = self.sound_step, row.step
            self.has_gradient = row.grad_norm is not None
        return None

    def _count_gradient(self, row: Row) -> None:
        if row.grad_norm is None or isfinite(row.grad_norm):
            self.bad_gradients = 0
            return
        if not self.bad_gradients:
            self.first_bad_gradient = row.step
        self.bad_gradients += 1

    def _count_zero(self, row: Row, loss: float) -> None:
        if loss == 0:
            self.zero_rows += 1
            self.converged = self._has_converged(row)
            return
        if self.zero_rows <= MASKED_STEPS + 2 * self.passing_zero_rows:
            self.passing_zero_rows = max(self.passing_zero_rows, self.zero_rows)
        self._note_level(row, abs(loss))
        self.zero_rows, self.nonzero_step = 0, row.step

    def _note_level(self, row: Row, size: float) -> None:
        tiny = size <= self.profile.vanishing
        self.tiny_steps = self.tiny_steps + row.step - self.nonzero_step if tiny else 0
        self.rows_since_tiny = 0 if tiny else min(self.rows_since_tiny + 1, RECENT_ROWS)
        self.had_gradient = bool(row.grad_norm)
        if self.rows_since_tiny == RECENT_ROWS:
            self.recent.clear()
        else:
            self.recent += (0.0, size) if self.zero_rows else (size,)
            del self.recent[:-RECENT_ROWS]

    def _has_converged(self, row: Row) -> bool:
        """Whether the loss came down to this zero, and did not fall to it at once."""
        recent = self.recent
        if 0 < (row.grad_norm or 0.0) < NEAR_ZERO:
            return True  # a tiny gradient goes with a rounded loss; NaN and masking give none
        if len(recent) == RECENT_ROWS and min(recent) > CLIFF:
            return False
        # A loss that is rounded to zero still has a gradient. A hinge has none, but comes and goes.
        if row.grad_norm == 0 and self.had_gradient and 0 not in recent:
            return False
        tiny_rows = sum(loss <= self.profile.vanishing for loss in recent)
        return self.tiny_steps > 1 or tiny_rows >= CONVERGED_ROWS

    def _diagnose(self, row: Row, loss: float) -> Fault | None:
        if not isfinite(loss):
            return death(f"Loss is {number(loss)}.", loss, self.sound_step)
        if loss == 0 and self.bad_gradients and self._zero_hides_nan(row):
            message = (
                f"Loss is 0.0 with a gradient norm of {number(row.grad_norm or 0)}, "
                "which is how the Trainer logs a NaN loss."
            )
            return death(message, loss, self.good_step)
        if loss == 0 and self._zero_is_dead(row):
            message = f"Loss has been exactly 0.0 since step {self.onset_step:,}."
            return death(message, loss, self.good_step, advice=_ZERO_ADVICE)
        stuck_for = row.step - self.first_bad_gradient
        if self.bad_gradients >= OVERFLOW_ROWS and stuck_for >= OVERFLOW_STEPS:
            message = (
                f"Gradient norm has been {number(row.grad_norm or 0)} since step "
                f"{self.first_bad_gradient:,}, so every update is skipped."
            )
            return death(message, loss, self.sound_step)
        return None

    def _zero_hides_nan(self, row: Row) -> bool:
        """One such step is a passing overflow. So are a few, where zero is the usual loss."""
        if not (self.profile.policy or self.recent):
            return row.step - self.nonzero_step > 1
        scaler_has_settled = self.sound_step > 0
        lasted = row.step - self.sound_step > MASKED_STEPS
        return scaler_has_settled and lasted and min(self.zero_rows, self.bad_gradients) > 1

    def _zero_is_dead(self, row: Row) -> bool:
        if self.zero_is_honest:
            return False
        if not self.nonzero_step and (row.grad_norm or self.zero_rows < CONFIRMING_ROWS):
            return False  # zero from the start, yet with a gradient, is an objective like GRPO's
        if not self.nonzero_step and self.profile.starts_late and row.grad_norm is None:
            return False  # it may have converged before the log begins
        if self.recent and self.zero_rows < CONFIRMING_ROWS:
            return False
        lasted = row.step - self.nonzero_step > (EASY_STEPS if self.recent else MASKED_STEPS)
        return lasted and self.zero_rows > 2 * self.passing_zero_rows


def death(
    message: str, value: float, good_step: int, metric: str = "loss", advice: str = _NAN_ADVICE
) -> Fault:
    return Fault(
        rule="non_finite",
        severity=Severity.CRITICAL,
        message=message,
        metric=metric,
        value=value,
        good_step=good_step,
        advice=advice,
        lower_rate=advice == _NAN_ADVICE,
    )
