"""A bounded picture of each metric: the whole run thinned, and the latest points in full."""

import math
import struct
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import compress, groupby, repeat
from operator import attrgetter, is_not, itemgetter

from msgspec import Struct

from watcher.model.curve import CurveKind, Point
from watcher.model.incident import Incident
from watcher.model.rows import Row
from watcher.model.text import number

MAX_CURVES, MAX_LEFT_OUT = 24, 200
OVERVIEW_POINTS = 480
REWARD_ROWS = 10
TRACE_BEFORE, TRACE_AFTER = 60, 40

Series = tuple[CurveKind, list[Point]]
Columns = tuple[list[int], list[float]]  # steps and values, which are paired only if kept

_step, _value = itemgetter(0), itemgetter(1)
_POINT = struct.Struct("<qd")


class Curve(Struct):
    """Its points stay packed, since every read of a run loads and stores all of its curves."""

    kind: CurveKind
    packed_overview: bytes = b""
    packed_recent: bytes = b""
    lowest: Point | None = None
    highest: Point | None = None
    first: list[Point] = []  # of a reward only

    @property
    def overview(self) -> list[Point]:
        return list(_POINT.iter_unpack(self.packed_overview))

    @property
    def recent(self) -> list[Point]:
        return list(_POINT.iter_unpack(self.packed_recent))

    @property
    def start(self) -> Point:
        return _POINT.unpack_from(self.packed_overview)

    @property
    def latest(self) -> Point:
        return _POINT.unpack_from(self.packed_recent, -_POINT.size)

    def extend(self, steps: list[int], values: list[float]) -> None:
        if self.kind == "reward":
            self.first = self.first + _points(steps, values, 0, REWARD_ROWS - len(self.first))
        latest = packed_points(steps[-TRACE_BEFORE:], values[-TRACE_BEFORE:])
        self.packed_recent = (self.packed_recent + latest)[-TRACE_BEFORE * _POINT.size :]
        most = OVERVIEW_POINTS // 2 if self.kind == "other" else OVERVIEW_POINTS
        if len(self.packed_overview) // _POINT.size + len(steps) > most:
            earlier_steps, earlier_values = columns_of(self.overview)
            steps, values = thin(earlier_steps + steps, earlier_values + values, most // 4)
            self.packed_overview = packed_points(steps, values)
        else:
            is_all = len(steps) <= TRACE_BEFORE
            self.packed_overview += latest if is_all else packed_points(steps, values)
        if self.kind != "other":  # nothing asks for the best of those
            self._note_extremes(steps, values)

    def _note_extremes(self, steps: list[int], values: list[float]) -> None:
        if finite := list(filter(math.isfinite, values)):
            low, high = min(finite), max(finite)
            if self.lowest is None or low < self.lowest[1]:
                self.lowest = steps[values.index(low)], low
            if self.highest is None or high > self.highest[1]:
                self.highest = steps[values.index(high)], high

    def best(self, goal: str) -> Point | None:
        return {"min": self.lowest, "max": self.highest}.get(goal)


def progress_metric(named: Mapping[str, Curve]) -> str:
    """Name the curve that shows how a run is doing: an RL run's reward, else the loss."""
    return next((name for name, curve in named.items() if curve.kind == "reward"), "loss")


def start_to_end(curve: Curve) -> str:
    """Compare a reward's first and last rows as means, since one row is too noisy to quote."""
    count = min(REWARD_ROWS, len(curve.recent) // 4 or 1)
    start, end = (
        sum(map(_value, points)) / count for points in (curve.first[:count], curve.recent[-count:])
    )
    return f"{number(start)} at the start, {number(end)} at the end"


class Curves(Struct):
    named: dict[str, Curve] = {}
    left_out: list[str] = []  # metrics for which there was no room

    def extend(
        self,
        rows: Sequence[Row],
        plotted: Mapping[str, Series],
        incidents: Sequence[Incident],
    ) -> None:
        batch = {name: (kind, columns_of(points)) for name, (kind, points) in plotted.items()}
        batch |= _of_training(rows) | _of_evaluations(rows)
        alarming = {each.fault.metric for each in incidents} - batch.keys()
        batch |= _named(rows, alarming)
        for incident in incidents:
            _, columns = batch.get(incident.fault.metric or "", ("other", ([], [])))
            self._trace(incident, *columns)
        for name, (kind, columns) in batch.items():
            if not columns[0]:
                continue
            if name in self.named or self._has_room_for(kind):
                self.named.setdefault(name, Curve(kind)).extend(*columns)
            elif len(self.left_out) < MAX_LEFT_OUT and name not in self.left_out:
                self.left_out.append(name)

    def _has_room_for(self, kind: CurveKind) -> bool:
        return kind == "loss" or sum(c.kind == kind for c in self.named.values()) < MAX_CURVES

    def _trace(self, incident: Incident, steps: list[int], values: list[float]) -> None:
        metric = incident.fault.metric or ""
        if not incident.trace or incident.traced != metric:
            at = bisect_left(steps, incident.step)
            earlier = self.named[metric].recent if metric in self.named else []
            before = (earlier + _points(steps, values, max(0, at - TRACE_BEFORE), at))[
                -TRACE_BEFORE:
            ]
            incident.trace = before + _points(steps, values, at, at + TRACE_AFTER)
            incident.traced = metric
        else:
            after = len(incident.trace) - bisect_left(incident.trace, incident.step, key=_step)
            incident.trace += _points(steps, values, 0, max(0, TRACE_AFTER - after))
        incident.after_good_step = _step_after(incident.fault.good_step, incident.trace)


def _step_after(step: int | None, points: list[Point]) -> int | None:
    """Return the next logged step. Before the first of the points, it goes by their spacing."""
    if step is None or not points:
        return None
    if step < points[0][0] and points[1:]:
        return min(points[0][0], step + points[1][0] - points[0][0])
    return next((each for each, _ in points if each > step), None)


def _points(
    steps: list[int], values: list[float], start: int, end: int | None = None
) -> list[Point]:
    return list(zip(steps[start:end], values[start:end], strict=True))


def packed_points(steps: list[int], values: list[float]) -> bytes:
    return b"".join(map(_POINT.pack, steps, values))


def columns_of(points: list[Point]) -> Columns:
    return list(map(_step, points)), list(map(_value, points))


def _logged(steps: list[int], values: list[float | None]) -> Columns:
    """Leave out the steps at which the figure was not logged."""
    present = [value for value in values if value is not None]
    if 0 < len(present) < len(steps):
        steps = list(compress(steps, map(is_not, values, repeat(None))))
    return steps if present else [], present


def _of_training(rows: Sequence[Row]) -> dict[str, tuple[CurveKind, Columns]]:
    own = [
        row
        for row in rows
        if row.loss is not None or row.grad_norm is not None or row.learning_rate is not None
    ]
    steps = [row.step for row in own]
    return {
        "grad_norm": ("other", _logged(steps, [row.grad_norm for row in own])),
        "learning_rate": ("other", _logged(steps, [row.learning_rate for row in own])),
        "loss": ("loss", _logged(steps, [row.loss for row in own])),
    }


def _of_evaluations(rows: Sequence[Row]) -> dict[str, tuple[CurveKind, Columns]]:
    evals: dict[str, list[Point]] = {}
    for row in [row for row in rows if row.evals]:
        for name, value in (row.evals or {}).items():
            evals.setdefault(name, []).append((row.step, value))
    return {name: ("eval", columns_of(points)) for name, points in evals.items()}


def _named(rows: Sequence[Row], alarming: set[str | None]) -> dict[str, tuple[CurveKind, Columns]]:
    """Pick, by their logged names, an RL run's figures and any other that raised an alarm."""
    kinds: dict[str | None, CurveKind] = dict.fromkeys(alarming, "other")
    for keys, _ in groupby(rows, attrgetter("rl")):
        if keys:  # a preference run has a margin for a reward, and goes by its loss
            others = (keys.margin, keys.kl, keys.length, keys.spread, keys.entropy, keys.cut_off)
            kinds |= {keys.reward: "reward", **dict.fromkeys((*others, *keys.parts), "other")}
    steps = [row.step for row in rows] if kinds else []
    return {
        name: (kind, columns)
        for name, kind in kinds.items()
        if name and (columns := _logged(steps, [row.values.get(name) for row in rows]))[0]
    }


def thin(steps: list[int], values: list[float], buckets: int) -> Columns:
    """Keep the ends, and the lowest, highest and first non-finite point of equal spans of steps."""
    first, last = steps[0], steps[-1]
    edges = [bisect_left(steps, first + (last - first) * i / buckets) for i in range(buckets)]
    kept, is_finite = {0, len(steps) - 1}, math.isfinite(sum(values))
    for start, end in zip(edges, [*edges[1:], len(steps)], strict=True):
        span = finite = values[start:end]
        if not (is_finite or math.isfinite(sum(span))):
            finite = [value for value in span if math.isfinite(value)]
            kept.update([start + i for i, value in enumerate(span) if not math.isfinite(value)][:1])
        if finite:
            kept.update((start + span.index(min(finite)), start + span.index(max(finite))))
    order = sorted(kept)
    return [steps[i] for i in order], [values[i] for i in order]
