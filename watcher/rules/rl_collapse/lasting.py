"""Measures for how long a noisy share has been high."""

from msgspec import Struct

SMOOTHING = 0.25
RUN_SHARE, LEAST_STEPS = 0.35, 20


class Lasting(Struct, gc=False):
    level: float | None = None  # a moving mean
    blocks: int = 0  # since it became high; 0 if it is not
    since: int = 0

    def add(self, step: int, share: float, high: float, low: float) -> None:
        """It is high from when it reaches `high` until it is under `low`."""
        level = share if self.level is None else self.level + SMOOTHING * (share - self.level)
        self.level = level
        if level >= (low if self.blocks else high):
            self.since = self.since if self.blocks else step
            self.blocks += 1
        else:
            self.blocks = 0


def patience(steps: int, length: float) -> float:
    """Return so many steps, or fewer in a run that would be half over by then."""
    return max(LEAST_STEPS, min(steps, RUN_SHARE * length))
