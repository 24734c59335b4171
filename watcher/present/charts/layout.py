"""Where everything on a chart goes, as fractions of the plot from its bottom left corner."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from watcher.model.curve import Chart, Point, Span
from watcher.model.text import number, printable
from watcher.present.charts.scales import LinearScale, LogScale, StepScale, Tick, value_scale

_NAMED_STEPS = 3

MarkColour = Literal["critical", "warning", "good", "checkpoint", "gap", "action", "idle"]


class Band(NamedTuple):
    start: float
    end: float
    tone: MarkColour
    has_onset: bool = False  # `start` is where it began, not merely the edge of the plot
    detected: float | None = None  # where it was detected, if that was after it began


class Key(NamedTuple):
    """An entry of the legend. Marks are named there, where no two labels can collide."""

    tone: MarkColour
    label: str
    shape: Literal["dot", "line", "dashes", "arrow"] = "dot"


class Layout(NamedTuple):
    title: str
    log: bool
    lines: list[list[tuple[float, float]]]  # broken wherever the value is not finite
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    bands: list[Band]  # incidents, then stretches without a finite value
    checkpoints: list[float]
    last_good: float | None
    interventions: list[float]
    legend: list[Key]


def lay_out(chart: Chart) -> Layout:
    title = printable(chart.metric)
    if not chart.points:
        return Layout(title, False, [], [], [], [], [], None, [], [])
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
    done = [
        (e.kind, e.step) for e in chart.interventions if e.step is not None and steps.covers(e.step)
    ]
    legend += _intervention_keys(done)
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
        interventions=sorted({steps.at(step) for _, step in done}),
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
    return span.since <= steps.last and (span.end_step is None or span.end_step >= steps.first)


def _tone(span: Span) -> MarkColour:
    return "idle" if span.dismissed else "critical" if span.critical else "warning"


def _band(span: Span, steps: StepScale) -> Band:
    end = steps.last if span.end_step is None else max(span.step, span.end_step)
    is_later = span.since < span.step and steps.covers(span.step)
    detected = steps.at(span.step) if is_later else None
    return Band(
        steps.at(span.since), steps.at(end), _tone(span), steps.covers(span.since), detected
    )


def _incident_keys(spans: list[Span]) -> list[Key]:
    """Name each rule once, critical ones first. A lone incident also says when it was detected."""
    alike: dict[tuple[MarkColour, str], list[Span]] = {}
    for span in sorted(spans, key=lambda span: not span.critical):
        alike.setdefault((_tone(span), printable(span.label)), []).append(span)
    keys = []
    for (tone, label), (first, *others) in alike.items():
        if others:
            keys.append(Key(tone, f"{label}, {len(others) + 1} times", "line"))
        elif first.since < first.step:
            keys.append(Key(tone, f"{label} since {first.since:,}", "line"))
            keys.append(Key(tone, f"detected at {first.step:,}", "dashes"))
        else:
            keys.append(Key(tone, f"{label} at {first.step:,}", "line"))
    return keys


def _intervention_keys(done: Sequence[tuple[str, int]]) -> list[Key]:
    """Name what watcher did at each step, or count each kind if there are many steps."""
    by_step: dict[int, dict[str, None]] = {}
    for kind, step in done:
        by_step.setdefault(step, {})[kind] = None
    labels = [f"{', '.join(kinds)} at {step:,}" for step, kinds in by_step.items()]
    if len(labels) > _NAMED_STEPS:
        counts = Counter(kind for kind, _ in done)
        labels = [", ".join(f"{n} {kind}{'s' * (n > 1)}" for kind, n in counts.items())]
    return [Key("action", label, "arrow") for label in labels]
