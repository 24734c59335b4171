"""Axes: where a number falls, from 0 to 1, and which round numbers to label."""

import math
from collections.abc import Sequence
from decimal import Decimal
from statistics import median_low
from typing import NamedTuple

_TICKS = 5  # at most this many intervals, so that labels fit a phone
_MARGIN = 0.06  # keeps the extremes off the frame
_SQUASHED = 8  # a peak this many times the median leaves the rest unreadable on a linear scale
_FLAT = 1e-4  # a smaller relative range would need more digits than a label has room for
_ZERO_ROOM = 0.14  # of a log axis, set aside for exact zeros


class Tick(NamedTuple):
    at: float
    label: str


class StepScale:
    def __init__(self, first: int, last: int) -> None:
        self.first, self.last = (first, last) if first < last else (first - 1, last + 1)

    def at(self, step: int) -> float:
        return (min(max(step, self.first), self.last) - self.first) / (self.last - self.first)

    def covers(self, step: int) -> bool:
        return self.first <= step <= self.last

    def ticks(self) -> list[Tick]:
        steps = _round_numbers(Decimal(self.first), Decimal(self.last))
        return [Tick(self.at(int(step)), _label(step)) for step in steps if step == int(step)]


class LinearScale:
    """An even axis. It works in units of the largest value, so that no difference overflows."""

    def __init__(self, values: Sequence[float]) -> None:
        self._unit = max(map(abs, values)) or 1.0
        low, high = min(values) / self._unit, max(values) / self._unit
        margin = (high - low) * _MARGIN if high - low > _FLAT else 0.1
        self._low, self._high = low - margin, high + margin

    def at(self, value: float) -> float:
        return self._place(value / self._unit)

    def _place(self, units: float) -> float:
        return (units - self._low) / (self._high - self._low)

    def ticks(self) -> list[Tick]:
        unit = Decimal(self._unit)
        values = _round_numbers(Decimal(self._low) * unit, Decimal(self._high) * unit)
        return [Tick(self._place(float(value / unit)), _label(value)) for value in values]


class LogScale:
    """A logarithmic axis for positive values. An exact zero, as of a dead loss, is its floor."""

    def __init__(self, values: Sequence[float]) -> None:
        low, high = math.log10(min(filter(None, values))), math.log10(max(values))
        margin = (high - low) * _MARGIN
        self._low, self._high = low - margin, high + margin
        self._floor = _ZERO_ROOM if 0 in values else 0.0

    def at(self, value: float) -> float:
        return self._place(math.log10(value)) if value else _MARGIN / 2

    def _place(self, exponent: float) -> float:
        return self._floor + (1 - self._floor) * (exponent - self._low) / (self._high - self._low)

    def ticks(self) -> list[Tick]:
        decades = self._high - self._low
        digits = (1, 2, 5) if decades < 2 else (1, 3) if decades < 3 else (1,)
        stride = math.ceil(decades / _TICKS)
        ticks = [
            Tick(self._place(exponent + math.log10(digit)), _label(Decimal(digit).scaleb(exponent)))
            for exponent in range(math.floor(self._low), math.ceil(self._high) + 1)
            for digit in digits
            if exponent % stride == 0 and self._low <= exponent + math.log10(digit) <= self._high
        ]
        return [Tick(self.at(0.0), "0"), *ticks] if self._floor else ticks


def value_scale(values: Sequence[float]) -> LinearScale | LogScale:
    """Choose the scale that shows these finite values best. There must be at least one."""
    positive = [value for value in values if value > 0]
    if positive and min(values) >= 0 and max(positive) / _SQUASHED > median_low(positive):
        return LogScale(values)
    return LinearScale(values)


def _round_numbers(low: Decimal, high: Decimal) -> list[Decimal]:
    least = (high - low) / _TICKS
    gaps = (Decimal(digit).scaleb(least.adjusted()) for digit in ("1", "2", "2.5", "5", "10"))
    gap = next(gap for gap in gaps if gap >= least)
    return [gap * count for count in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _label(value: Decimal) -> str:
    value = value.normalize()
    if not value or -4 <= value.adjusted() < 7:
        return f"{value:,f}"
    return f"{value:e}".replace("e+", "e")
