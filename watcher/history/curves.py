"""A bounded picture of each metric: the whole run thinned, and the latest points in full."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import attrgetter, itemgetter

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

_step, _value = itemgetter(0), itemgetter(1)


class Curve(Struct):
    kind: CurveKind
    overview: list[Point] = []
    recent: list[Point] = []
    lowest: Point | None = None
    highest: Point | None = None
    first: list[Point] = []  # of a reward only

    def extend(self, points: list[Point]) -> None:
        if self.kind == "reward":
            self.first = self.first + points[: REWARD_ROWS - len(self.first)]
        self.recent = (self.recent + points[-TRACE_BEFORE:])[-TRACE_BEFORE:]
        self.overview = self.overview + points
        most = OVERVIEW_POINTS // 2 if self.kind == "other" else OVERVIEW_POINTS
        if len(self.overview) > most:
            points = self.overview = thin(self.overview, most // 4)  # keeps extremes
        if self.kind == "other":  # nothing asks for its best
            return
        known = [*filter(None, (self.lowest, self.highest)), *points]
        finite = [point for point in known if math.isfinite(point[1])]
        self.lowest = min(finite, key=_value, default=None)
        self.highest = max(finite, key=_value, default=None)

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
        batch: dict[str, Series] = {
            "loss": ("loss", [(row.step, row.loss) for row in rows if row.loss is not None])
        }
        for row in [row for row in rows if row.evals]:
            for name, value in (row.evals or {}).items():
                batch.setdefault(name, ("eval", []))[1].append((row.step, value))
        batch = {**plotted, **_of_optimizer(rows), **batch}
        alarming = {each.fault.metric for each in incidents} - batch.keys()
        batch |= _named(rows, alarming)
        for incident in incidents:
            self._trace(incident, batch)
        for name, (kind, points) in batch.items():
            if not points:
                continue
            if name in self.named or self._has_room_for(kind):
                self.named.setdefault(name, Curve(kind)).extend(points)
            elif len(self.left_out) < MAX_LEFT_OUT and name not in self.left_out:
                self.left_out.append(name)

    def _has_room_for(self, kind: CurveKind) -> bool:
        return kind == "loss" or sum(c.kind == kind for c in self.named.values()) < MAX_CURVES

    def _trace(self, incident: Incident, batch: Mapping[str, Series]) -> None:
        metric = incident.fault.metric or ""
        points = batch[metric][1] if metric in batch else []
        if not incident.trace or incident.traced != metric:
            at = bisect_left(points, incident.step, key=_step)
            earlier = self.named[metric].recent if metric in self.named else []
            before = (earlier + points[max(0, at - TRACE_BEFORE) : at])[-TRACE_BEFORE:]
            incident.trace, incident.traced = before + points[at : at + TRACE_AFTER], metric
        else:
            after = len(incident.trace) - bisect_left(incident.trace, incident.step, key=_step)
            incident.trace += points[: max(0, TRACE_AFTER - after)]
        incident.after_good_step = _step_after(incident.fault.good_step, incident.trace)


def _step_after(step: int | None, points: list[Point]) -> int | None:
    """Return the next logged step. Before the first of the points, it goes by their spacing."""
    if step is None or not points:
        return None
    if step < points[0][0] and points[1:]:
        return min(points[0][0], step + points[1][0] - points[0][0])
    return next((each for each, _ in points if each > step), None)


def _of_optimizer(rows: Sequence[Row]) -> dict[str, Series]:
    norms = [(row.step, row.grad_norm) for row in rows if row.grad_norm is not None]
    rates = [(row.step, row.learning_rate) for row in rows if row.learning_rate is not None]
    return {"grad_norm": ("other", norms), "learning_rate": ("other", rates)}


def _named(rows: Sequence[Row], alarming: set[str | None]) -> dict[str, Series]:
    """Pick, by their logged names, an RL run's figures and any other that raised an alarm."""
    kinds: dict[str | None, CurveKind] = dict.fromkeys(alarming, "other")
    for keys, _ in groupby(rows, attrgetter("rl")):
        if keys:  # a preference run has a margin for a reward, and goes by its loss
            others = (keys.margin, keys.kl, keys.length, keys.spread, keys.entropy, keys.cut_off)
            kinds |= {keys.reward: "reward", **dict.fromkeys((*others, *keys.parts), "other")}
    return {
        name: (kind, points)
        for name, kind in kinds.items()
        if name and (points := [(row.step, row.values[name]) for row in rows if name in row.values])
    }


def thin(points: list[Point], buckets: int) -> list[Point]:
    """Keep the ends, and the lowest, highest and first non-finite point of equal spans of steps."""
    first, last = points[0][0], points[-1][0]
    edges = [
        bisect_left(points, first + (last - first) * i / buckets, key=_step) for i in range(buckets)
    ]
    values = list(map(_value, points))
    kept = {0, len(points) - 1}
    for start, end in zip(edges, [*edges[1:], len(points)], strict=True):
        span = finite = values[start:end]
        if not math.isfinite(sum(span)):
            finite = [value for value in span if math.isfinite(value)]
            kept.update([start + i for i, value in enumerate(span) if not math.isfinite(value)][:1])
        if finite:
            kept.update((start + span.index(min(finite)), start + span.index(max(finite))))
    return [points[i] for i in sorted(kept)]
