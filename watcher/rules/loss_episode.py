"""One rise of the loss, followed until it heals. Values are logarithms, as in the baseline."""

from math import exp, log

from msgspec import Struct

from watcher.model.incident import Fault, Severity
from watcher.model.text import number
from watcher.rules.loss_baseline import median

SPIKE, DIVERGENCE = "loss_spike", "loss_divergence"

STILL_UP = 0.6  # of the margin that began the episode
# Both rows and steps, as a row can be one step or a thousand.
LASTING_ROWS, LASTING_STEPS = 7, 20
CALM_ROWS, CALM_STEPS = 8, 50
SOUND_ROWS = 3  # calm ones, after which a spike's checkpoints are trusted again
LONG_STEPS = 500  # up for this long, three high rows are enough
BLOWN_UP = log(4)  # this high, the rows alone are enough

_ADVICE = {
    SPIKE: "If it recurs, look at the data around this step or lower the learning rate.",
    DIVERGENCE: "Lower the learning rate or lengthen the warm-up, and check max_grad_norm.",
}


def unlog(value: float) -> float:
    return exp(min(value, 709.0))  # beyond that, exp raises


class Episode(Struct, kw_only=True):
    rule: str  # that found it
    loss: float  # of the row that began it, as logged
    normal: float  # frozen from before, like `base` and `margin`
    base: float  # what the margin is measured from: `normal`, unless that is near zero
    margin: float
    good_step: int
    last_high_step: int
    latest: list[float]
    rows_to_confirm: int  # that have to be as high before anyone is told
    height: float = 0.0
    was_up: bool = False  # for more than a single row
    up_rows: int = 0
    up_since: int = 0  # a step
    calm_rows: int = 0
    told: Severity | None = None

    def take(self, step: int, value: float) -> None:
        self.latest = [*self.latest[-2:], value]
        self.height = max(self.height, max(self.latest) - self.normal)
        up = median(self.latest) > self.base + STILL_UP * self.margin
        if not self.up_rows:
            self.up_since = step
        self.up_rows = self.up_rows + 1 if up else 0
        self.was_up = self.was_up or up
        if up or value > self.base + self.margin:
            self.calm_rows, self.last_high_step = 0, step
        else:
            self.calm_rows += 1

    def has_healed(self, step: int) -> bool:
        return self.calm_rows >= CALM_ROWS and step - self.last_high_step >= CALM_STEPS

    def sound_from(self) -> int | None:
        """The first step after the rise, if the loss has been back for long enough to say."""
        needed = CALM_ROWS if self.told is Severity.CRITICAL else SOUND_ROWS
        return self.last_high_step + 1 if self.calm_rows >= needed else None

    def has_lasted(self, step: int, patience: float) -> bool:
        steps, lowest = step - self.up_since, min(self.latest) - self.base
        if self.up_rows >= LASTING_ROWS * patience:
            return steps >= LASTING_STEPS * patience or lowest > BLOWN_UP
        return steps >= LONG_STEPS * patience and lowest > self.margin

    def warning(self) -> Fault:
        what = "jumped to" if self.rule == SPIKE else "has climbed to"
        return self._fault(self.rule, Severity.WARNING, what, self.loss)

    def critical(self) -> Fault:
        loss = unlog(median(self.latest))
        return self._fault(DIVERGENCE, Severity.CRITICAL, "has stayed up, at", loss)

    def _fault(self, rule: str, severity: Severity, what: str, loss: float) -> Fault:
        normal = unlog(self.normal)
        # A policy loss is judged as 1 whenever it is lower.
        was = "1 or less" if self.normal == 0 and self.base > 0 else f"about {number(normal)}"
        return Fault(
            rule=rule,
            severity=severity,
            message=f"Loss {what} {number(loss)}; {was} was normal.",
            metric="loss",
            value=loss,
            normal=normal,
            good_step=self.good_step,
            advice=_ADVICE[rule],
        )
