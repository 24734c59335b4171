"""Where everything on a chart goes, as fractions of the plot from its bottom left corner."""

import math
from itertools import groupby
from typing import Literal, NamedTuple

from watcher.model.curve import Chart, Point, Span
from watcher.model.text import number, printable
from watcher.present.charts.scales import LinearScale, LogScale, StepScale, Tick, value_scale

Tone = Literal["critical", "warning", "good", "checkpoint", "gap"]


class Band(NamedTuple):
    start: float
    end: float
    tone: Tone
    has_onset: bool = False  # `start` is where it began, not merely the edge of the plot


class Key(NamedTuple):
    """An entry of the legend. Marks are named there, where no two labels can collide."""

    tone: Tone
    label: str


class Layout(NamedTuple):
    title: str
    log: bool
    lines: list[list[tuple[float, float]]]  # broken wherever the value is not finite
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    bands: list[Band]  # incidents, then stretches without a finite value
    checkpoints: list[float]
    last_good: float | None
    legend: list[Key]


def lay_out(chart: Chart) -> Layout:
    title = printable(chart.metric)
    if not chart.points:
        return Layout(title, False, [], [], [], [], [], None, [])
    steps = _step_scale(chart)
    finite = [value for _, value in chart.points if math.isfinite(value)]
    # From zero, a speed or a memory figure shows in proportion and its noise looks like noise.
    from_zero = chart.kind in ("speed", "memory") or not finite
    values = LinearScale([0.0, *finite]) if from_zero else value_scale(finite)
    stretches = [list(group) for _, group in groupby(chart.points, key=_is_finite)]
    gaps = [stretch for stretch in stretches if not _is_finite(stretch[0])]
    spans = [span for span in chart.incidents if _overlaps(span, steps)]
    checkpoints = [steps.at(step) for step in chart.checkpoint_steps if steps.covers(step)]
    last_good = chart.last_good_step

    legend = _incident_keys(spans)
    if gaps:
        names = sorted({number(value) for gap in gaps for _, value in gap})
        legend.append(Key("gap", " or ".join(names)))
    if last_good is not None:
        where = "" if steps.covers(last_good) else " (off the chart)"
        legend.append(Key("good", f"last good checkpoint at {last_good:,}{where}"))
    if checkpoints:
        legend.append(Key("checkpoint", "checkpoint"))

    return Layout(
        title=title,
        log=isinstance(values, LogScale),
        lines=[
            [(steps.at(step), values.at(value)) for step, value in stretch]
            for stretch in stretches
            if _is_finite(stretch[0])
        ],
        x_ticks=steps.ticks(),
        y_ticks=values.ticks() if finite else [],
        bands=[_band(span, steps) for span in spans]
        + [Band(steps.at(min(gap)[0]), steps.at(max(gap)[0]), "gap") for gap in gaps],
        checkpoints=checkpoints,
        last_good=steps.at(last_good)
        if last_good is not None and steps.covers(last_good)
        else None,
        legend=legend,
    )


def _is_finite(point: Point) -> bool:
    return math.isfinite(point[1])


def _step_scale(chart: Chart) -> StepScale:
    """Span the curve and the marks that matter, unless they would squeeze it into a corner."""
    steps = [step for step, _ in chart.points]
    first, last = min(steps), max(steps)
    reach = 2 * (last - first) or math.inf
    marks = [span.step for span in chart.incidents if span.step > last and span.end_step is None]
    if chart.last_good_step is not None:
        marks.append(chart.last_good_step)
    near = [mark for mark in marks if first - reach <= mark <= last + reach]
    return StepScale(min([first, *near]), max([last, *near]))


def _overlaps(span: Span, steps: StepScale) -> bool:
    return span.step <= steps.last and (span.end_step is None or span.end_step >= steps.first)


def _tone(span: Span) -> Tone:
    return "critical" if span.critical else "warning"


def _band(span: Span, steps: StepScale) -> Band:
    end = steps.last if span.end_step is None else max(span.step, span.end_step)
    return Band(steps.at(span.step), steps.at(end), _tone(span), steps.covers(span.step))


def _incident_keys(spans: list[Span]) -> list[Key]:
    """Make one legend entry for each rule, critical ones first."""
    onsets: dict[Key, list[int]] = {}
    for span in sorted(spans, key=lambda span: not span.critical):
        onsets.setdefault(Key(_tone(span), printable(span.label)), []).append(span.step)
    return [
        Key(tone, f"{label} at {steps[0]:,}" if len(steps) == 1 else f"{label}, {len(steps)} times")
        for (tone, label), steps in onsets.items()
    ]
