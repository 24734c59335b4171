"""Follows one rise of the loss until it heals. Values are logarithms, as in the baseline."""

from math import exp
from statistics import median_high

from msgspec import Struct

from watcher.model.incident import Fault, Severity
from watcher.model.text import number
from watcher.rules.loss.baseline import BEST_ROWS, BLOWN_UP, LEVEL_ROWS, YOUNG_ROWS
from watcher.rules.roles import LOSS

SPIKE, DIVERGENCE = "loss_spike", "loss_divergence"

# With `group_by_length` the loss is a sawtooth: Trainer sorts the examples of this many steps.
LENGTH_GROUP_STEPS = 50
STILL_UP = 0.6  # of the margin that began the episode
# A rise has lasted, or healed, after so many rows and a length group: a row can be one step.
LASTING_ROWS, CALM_ROWS = 7, 8
SOUND_ROWS = 3  # calm ones, after which a spike's checkpoints are trusted again
LONG_STEPS = 500  # up for this long, three high rows are enough
SMALL_RISE_STEPS = 200  # a creep or a small step has to last this long

_ADVICE = {
    SPIKE: "A spike that heals needs no action. If spikes recur, look at the data of these steps.",
    DIVERGENCE: "The learning rate is probably too high. If the data changed here on purpose, "
    "this is a false alarm.",
}


def unlog(value: float) -> float:
    return exp(min(value, 709.0))  # beyond that, exp raises


class Step(Struct):
    """A rise too small for a spike, which counts only if the rows after it stay up."""

    normal: float
    margin: float
    good_step: int
    since: int
    latest: list[float]

    def holds(self, value: float) -> bool:
        self.latest = [*self.latest[1 - BEST_ROWS :], value]
        least = STILL_UP * self.margin if len(self.latest) < LEVEL_ROWS else self.margin
        is_up = median_high(self.latest[-LEVEL_ROWS:]) > self.normal + STILL_UP * self.margin
        return is_up and value > self.normal and median_high(self.latest) > self.normal + least

    def has_lasted(self, step: int) -> bool:
        return len(self.latest) >= YOUNG_ROWS and step - self.since >= SMALL_RISE_STEPS


class Episode(Struct):
    rule: str  # that found it
    loss: float  # of the row that began it, as logged
    normal: float  # frozen from before, like `base` and `margin`
    base: float  # what the margin is measured from: `normal`, unless that is near zero
    margin: float
    good_step: int
    onset_step: int
    last_high_step: int
    latest: list[float]
    height: float = 0.0  # above normal, at its highest
    up_rows: int = 0
    up_since: int = 0  # a step
    calm_rows: int = 0
    told: Severity | None = None

    def take(self, step: int, value: float) -> None:
        self.latest = [*self.latest[-2:], value]
        self.height = max(self.height, max(self.latest[1:]) - self.normal)
        up = median_high(self.latest) > self.base + STILL_UP * self.margin
        if not self.up_rows:
            self.up_since = step
        self.up_rows = self.up_rows + 1 if up else 0
        if up or value > self.base + self.margin:
            self.calm_rows, self.last_high_step = 0, step
        else:
            self.calm_rows += 1

    def has_healed(self, step: int) -> bool:
        return self.calm_rows >= CALM_ROWS and step - self.last_high_step >= LENGTH_GROUP_STEPS

    def sound_from(self) -> int | None:
        """The first step after the rise, if the loss has been back for long enough to say."""
        needed = CALM_ROWS if self.told is Severity.CRITICAL else SOUND_ROWS
        return self.last_high_step + 1 if self.calm_rows >= needed else None

    def has_lasted(self, step: int, patience: float) -> bool:
        steps, lowest = step - self.up_since, min(self.latest) - self.base
        if median_high(self.latest) < self.base + LOSS.jump.least:
            return False  # too small a rise to wake anyone
        if self.up_rows >= LASTING_ROWS * patience:
            return steps >= LENGTH_GROUP_STEPS * patience or lowest > BLOWN_UP
        return steps >= LONG_STEPS * patience and lowest > self.margin

    def warning(self) -> Fault:
        what = "jumped to" if self.rule == SPIKE else "has climbed to"
        return self._fault(self.rule, Severity.WARNING, what, self.loss)

    def critical(self) -> Fault:
        loss = unlog(median_high(self.latest))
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
            onset_step=self.onset_step,
            advice=_ADVICE[rule],
            lower_rate=rule == DIVERGENCE,
        )
