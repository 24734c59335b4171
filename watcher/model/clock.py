"""The clock that the loop and its threads are given, so that a test can move it."""

from typing import Protocol


class Clock(Protocol):
    """Tells the time. The `time` module is the real one."""

    def time(self) -> float: ...

    def monotonic(self) -> float: ...
