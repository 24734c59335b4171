"""Series of points, and charts of them as data."""

from typing import Literal

from msgspec import Struct

Point = tuple[int, float]  # step, value; the value may be NaN or infinite
CurveKind = Literal["reward", "loss", "eval", "speed", "memory", "other"]
STEP_RATE = "steps/s"  # the speed curve from which the time left is worked out


class Span(Struct, frozen=True):
    """An incident as a chart marks it."""

    label: str
    step: int
    end_step: int | None
    critical: bool


class Chart(Struct, frozen=True, kw_only=True):
    metric: str
    kind: CurveKind = "other"
    points: list[Point]  # at most about a thousand; thinning has kept the spikes
    incidents: list[Span] = []
    checkpoint_steps: list[int] = []
    last_good_step: int | None = None
