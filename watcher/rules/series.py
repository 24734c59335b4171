"""Summarises any logged figure in bounded memory, and tests it in units of its own noise."""

from itertools import pairwise
from math import frexp, inf, sqrt
from operator import sub

from msgspec import Struct

WINDOW = 64  # the latest points, which are kept
MARK_SPACING = 1.3  # each running total is of this many times the points of the one before
_MEAN_EXCURSION = 0.52  # in sigmas, of independent normal noise, as `noise_of` trims it


class Margin(Struct, frozen=True):
    """How large a change must be to count: at least `least`, and so many times the noise."""

    least: float
    sigmas: float

    def at(self, noise: float, scale: float = 1.0) -> float:
        """Return the size for this noise. `least` is a share of `scale`."""
        return max(self.least * scale, self.sigmas * noise)


class Series(Struct, kw_only=True):
    """The start, level, best, noise and trend of one figure."""

    sign: int = 1  # makes a positive difference a worse one: -1 where higher is better
    span: int = 1  # the points that make a level
    values: list[float] = []
    steps: list[int] = []
    settled: int = 0  # how many of `values` are in the figures below
    count: int = 0
    total: float = 0.0
    marks: list[tuple[int, float]] = []  # earlier counts and totals, sparser as they grow
    best: float = inf  # of the levels
    best_step: int = 0

    def append(self, step: int, value: float) -> None:
        """Keep a point for `settle`, which a long series calls only now and then."""
        self.values.append(value)
        self.steps.append(step)

    def add(self, step: int, value: float) -> None:
        self.append(step, value)
        self.settle()
        level = self.level
        if self.count == 1 or self.sign * (level - self.best) < 0:
            self.best, self.best_step = level, step

    def stride(self) -> int:
        """Return how many points may pass between looks. A long series changes slowly."""
        stride = 1 + self.count // (2 * WINDOW)
        return stride if stride < 4 * WINDOW else 4 * WINDOW

    def settle(self) -> None:
        """Take in the points that were appended."""
        values = self.values
        self.count += len(values) - self.settled
        self.total += sum(values[self.settled :])
        if not self.marks or self.count >= MARK_SPACING * self.marks[-1][0]:
            self.marks.append((self.count, self.total))
        if len(values) > WINDOW:
            del values[:-WINDOW], self.steps[:-WINDOW]
        self.settled = len(values)

    @property
    def latest(self) -> float:
        return self.values[-1]

    @property
    def level(self) -> float:
        latest = self.values[-self.span :]
        return sum(latest) / len(latest)

    @property
    def start(self) -> float:
        """The mean of about the first eighth of the points."""
        count, total = self._mark(self.count / 8)
        return total / count

    @property
    def recent(self) -> float:
        """The mean of about the latest third of the points."""
        count, total = self._mark(self.count * 2 / 3)
        return (self.total - total) / (self.count - count) if self.count > count else self.latest

    @property
    def noise(self) -> float:
        return noise_of(self.values)

    def gap(self, value: float) -> float:
        """Return how far this value is behind the best."""
        return self.sign * (value - self.best)

    def has_worsened(self, points: int, least: float, sigmas: float) -> bool:
        """Return whether the latest points are behind the best: together, and each by half."""
        latest = self.values[-points:]
        if self.count <= points or min(map(self.gap, latest)) <= least / 2:
            return False
        error = sqrt(1 / points + 1 / min(self.count - points, self.span))
        # A worse level is often noisier too.
        noise = max(cautious(self), noise_of(self.values[-WINDOW // 4 :]))
        return self.gap(sum(latest) / points) > max(least + error * noise, sigmas * error * noise)

    def has_improved(self, margin: Margin, scale: float = 1.0) -> bool:
        """Return whether it is better lately than at its start, or is still getting better."""
        spans = [(total / count, count) for count, total in self.marks if count <= self.count / 2]
        return self._beats([*spans, *self._middle()], margin, scale)

    def is_improving(self, margin: Margin, scale: float = 1.0) -> bool:
        """Return whether the latest third of the points is better than the third before."""
        return self._beats(self._middle(), margin, scale)

    def repeats(self, tolerance: float = 0.0) -> int:
        """Return for how many points it has been stuck at its latest value."""
        latest = self.latest
        moved = (n for n, each in enumerate(self.values[::-1]) if abs(each - latest) > tolerance)
        return next(moved, len(self.values))

    def _mark(self, count: float) -> tuple[int, float]:
        return next((mark for mark in reversed(self.marks) if mark[0] <= count), self.marks[0])

    def _middle(self) -> list[tuple[float, int]]:
        (first, before), (end, total) = self._mark(self.count / 3), self._mark(self.count * 2 / 3)
        return [((total - before) / (end - first), end - first)] if end > first else []

    def _beats(self, earlier: list[tuple[float, int]], margin: Margin, scale: float) -> bool:
        if not earlier:
            return False
        recent = self.recent
        gains = [(self.sign * (mean - recent), count) for mean, count in earlier]
        gains = [each for each in gains if each[0] > margin.least * scale]
        noise = margin.sigmas * cautious(self) if gains else 0.0
        return any(gain > noise * sqrt(1 / count + 3 / self.count) for gain, count in gains)


def noise_of(values: list[float]) -> float:
    """Estimate a sigma from how far each point lies outside its two neighbours.

    A trend, a step or a single turn adds nothing to that, and so cannot pass for noise and excuse
    itself. The largest few are trimmed, so neither can an outlier.
    """
    slopes = list(map(sub, values[1:], values))
    turns: list[float] = [
        (a if a < -b else -b) if a > 0 else (b if b < -a else -a)
        for a, b in pairwise(slopes)
        if a * b < 0
    ]
    turns.sort()
    trimmed = 1 + len(values) // 16
    if len(turns) <= trimmed:
        return 0.0
    total = sum(turns[:-trimmed]) + trimmed * turns[-trimmed - 1]
    return total / (len(values) - 2) / _MEAN_EXCURSION


def widest_noise(values: list[float]) -> tuple[float, float]:
    """Return sigmas that err high, for judging one point: from point to point, and in all.

    Bends show too little where neighbours are alike, and rises over a few points show too
    little in a descent. For independent normal noise, the 75th percentile of |a - 2b + c| is
    2.82 sigmas, and the 85th of a - b is 1.47. It takes five points.
    """
    scale = doubt(len(values))
    slopes = list(map(sub, values[1:], values))
    bends = sorted(map(abs, map(sub, slopes[1:], slopes)))
    rises = sorted(map(sub, values[4:], values))
    jitter = scale * bends[(len(bends) - 1) * 3 // 4] / 2.82
    return jitter, max(jitter, scale * rises[(len(rises) - 1) * 17 // 20] / 1.47)


def doubt(points: int) -> float:
    """Return how many times larger a noise may be than so few points show."""
    return 1 + (8 / max(points, 4)) ** 2


def cautious(series: Series) -> float:
    return series.noise * sqrt(doubt(series.count))


def last_digit(value: float) -> float:
    """Return what the value was rounded to, if that was a few decimals or half precision."""
    for decimals in range(1, 5):
        if round(value, decimals) == value:
            return 10.0**-decimals
    mantissa, exponent = frexp(value)
    for bits in (8, 11):  # bfloat16, float16
        if (mantissa * 2**bits).is_integer():
            return float(2.0 ** (exponent - bits))
    return 0.0
