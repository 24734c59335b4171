"""Series of points, and charts of them as data."""

from typing import Literal

from msgspec import Struct

Point = tuple[int, float]  # step, value; the value may be NaN or infinite
CurveKind = Literal["reward", "loss", "eval", "speed", "memory", "other"]
STEP_RATE = "steps/s"  # the speed curve from which the time left is worked out


class Span(Struct, frozen=True):
    """An incident as a chart marks it."""

    label: str
    step: int  # at which it was detected
    end_step: int | None
    critical: bool
    onset_step: int | None = None  # at which it began
    dismissed: bool = False

    @property
    def since(self) -> int:
        return self.step if self.onset_step is None else self.onset_step


class Intervention(Struct, frozen=True):
    """Something that watcher did to a run."""

    kind: Literal["rollback", "restart", "rate change", "dropped step"]
    step: int | None  # where a chart marks it
    text: str
    at: float | None = None


class Chart(Struct, frozen=True, kw_only=True):
    metric: str
    kind: CurveKind = "other"
    points: list[Point]  # at most about a thousand; thinning has kept the spikes
    incidents: list[Span] = []
    checkpoint_steps: list[int] = []
    last_good_step: int | None = None
    interventions: list[Intervention] = []
