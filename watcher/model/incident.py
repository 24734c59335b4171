"""What rules say, and the incidents that follow from it."""

from enum import Enum
from functools import total_ordering

from msgspec import Struct

from watcher.model.curve import Point
from watcher.model.job import Cause

# What watcher reports about itself. These have no settings, but can be silenced.
ACTION = "action"
DELIVERY = "delivery"
INTERNAL_ERROR = "internal_error"
KEEP_LAST_GOOD = "keep_last_good"
STATE = "state"
OWN_RULE_NAMES = (ACTION, DELIVERY, INTERNAL_ERROR, KEEP_LAST_GOOD, STATE)


@total_ordering
class Severity(Enum):
    INFO = "info"
    WARNING = "warning"
    CRITICAL = "critical"

    def __lt__(self, other: "Severity") -> bool:
        order = list(Severity)
        return order.index(self) < order.index(other)

    def __str__(self) -> str:
        return self.value


class Fault(Struct, frozen=True, kw_only=True):
    """A rule's account of something bad."""

    rule: str
    severity: Severity
    message: str  # one plain sentence with the value and what was normal; no run name
    metric: str | None = None  # also the name of the curve to draw
    value: float | None = None
    normal: float | None = None
    good_step: int | None = None  # last step before the trouble began; None: weights are unharmed
    onset_step: int | None = None  # when trouble that leaves the weights unharmed began
    never_learned: bool = False  # so no checkpoint is worth resuming from
    advice: str = ""  # what to try
    lower_rate: bool = False  # a lower learning rate is the likely cure
    headline: str = ""  # a few plain words for the title, where the rule's name says too little
    cause: Cause | None = None  # of a `stall`
    evidence: str | None = None
    detail: str | None = None  # of a silence: what `message` says after the figures


def internal_error(message: str) -> Fault:
    """Return the fault for a bug in watcher, which is told so that its silence can be trusted."""
    advice = "Faults may be missed here. Please report this as a bug in watcher."
    return Fault(rule=INTERNAL_ERROR, severity=Severity.WARNING, message=message, advice=advice)


class Verdict(Struct, frozen=True):
    """A rule's new opinion on one incident key. A rule that cannot tell gives none.

    A fault opens an incident, or updates the one that is open for the same key; the incident
    keeps its first step and its highest severity. `None` means fine again, and resolves it.
    """

    index: int  # of the row, within the batch being judged
    key: str  # `loss_spike` and `loss_divergence` share one, so the second is an escalation
    fault: Fault | None
    sound_from: int | None = None  # with `None`: the trouble was over by this earlier step


class Incident(Struct):
    key: str
    fault: Fault
    step: int
    end_step: int | None = None
    trace: list[Point] = []  # the metric around `step`
    traced: str = ""  # which metric that is
    sound_from: int | None = None  # the weights are fine again, which can be well before the end
    after_good_step: int | None = None  # the metric's next logged step after `fault.good_step`

    @property
    def is_open(self) -> bool:
        return self.end_step is None

    @property
    def since(self) -> int:
        """The step at which the trouble began. It was detected at `step`, which may be later."""
        known = (self.fault.onset_step, self.after_good_step, self.step)
        return min(next(step for step in known if step is not None), self.step)
