"""A chart as SVG for pages, which colour it with CSS.

Positions are percentages, so the plot takes any width while its lettering keeps its size. Axis
labels lie outside the element's box, in margins that the page provides.
"""

import math
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby

from watcher.present.charts.layout import Layout
from watcher.present.charts.scales import LinearScale

_UNITS = 1000  # of the stretched square that holds the curve


def render_svg(layout: Layout) -> str:
    about = escape(", ".join([f"{layout.title} by step", *(key.label for key in layout.legend)]))
    parts = "".join([*_axes(layout), *_marks(layout), *_lines(layout)])
    return f'<svg class="plot" role="img" aria-label="{about}">{parts}</svg>'


def render_sparkline(values: Sequence[float]) -> str:
    """Draw a bare curve. A value that is not finite is a red stroke along the top."""
    scale = LinearScale([value for value in values if math.isfinite(value)] or [0.0])
    curve, gaps = [], []
    for finite, stretch in groupby(enumerate(values), key=lambda pair: math.isfinite(pair[1])):
        if finite:
            curve.append("M" + " ".join(f"{x},{(1 - scale.at(y)) * 99:.0f}" for x, y in stretch))
        else:
            gaps.append("M" + " ".join(f"{x},0" for x, _ in stretch))
    paths = "".join(  # "h0" gives a lone point a dot
        f'<path class="{name}" d="{"h0".join(parts)}h0"/>'
        for name, parts in (("curve", curve), ("gap", gaps))
        if parts
    )
    box = f"0 0 {max(1, len(values) - 1)} 99"
    return f'<svg class="spark" viewBox="{box}" preserveAspectRatio="none">{paths}</svg>'


def _axes(layout: Layout) -> Iterator[str]:
    for at, label in layout.y_ticks:
        yield f'<line class="grid" x2="100%" y1="{_y(at)}" y2="{_y(at)}"/>'
        yield f'<text x="-8" y="{_y(at)}" dy="4" text-anchor="end">{label}</text>'
    yield '<line class="axis" x2="100%" y1="100%" y2="100%"/>'
    for at, label in layout.x_ticks:
        yield f'<text x="{_x(at)}" y="100%" dy="19" text-anchor="middle">{label}</text>'
    if not layout.lines:
        yield '<text x="50%" y="50%" text-anchor="middle">No finite value</text>'


def _marks(layout: Layout) -> Iterator[str]:
    for start, end, tone, has_onset, detected in layout.bands:
        if tone == "gap":
            yield f'<line class="gap" x1="{_x(start)}" x2="{_x(end)}" y1="-4" y2="-4"/>'
        elif tone != "idle":  # a false alarm keeps its lines, in grey
            width = _x(end - start)
            yield f'<rect class="band {tone}" x="{_x(start)}" width="{width}" height="100%"/>'
        if has_onset:
            yield _upright(start, f"onset {tone}")
        if detected is not None:
            yield _upright(detected, f"detected {tone}")
    for step in layout.interventions:
        yield _upright(step, "action")
        arrow = '<polygon class="action" points="-5,-9 5,-9 0,0"/>'
        yield f'<svg x="{_x(step)}">{arrow}</svg>'
    for at in sorted({_x(at) for at in layout.checkpoints}):
        yield f'<circle class="checkpoint" cx="{at}" cy="100%" r="2.5"/>'
    if layout.last_good is not None:
        yield _upright(layout.last_good, "good")
        yield f'<circle class="good" cx="{_x(layout.last_good)}" cy="100%" r="4.5"/>'


def _lines(layout: Layout) -> Iterator[str]:
    path = "".join(
        "M" + " ".join(f"{x * _UNITS:.0f},{(1 - y) * _UNITS:.0f}" for x, y in line)
        for line in layout.lines
    )
    yield f'<svg viewBox="0 0 {_UNITS} {_UNITS}" preserveAspectRatio="none">'
    yield f'<path class="curve" d="{path}"/></svg>'
    for line in layout.lines:  # a point between two gaps would otherwise not show
        yield f'<circle class="tip" cx="{_x(line[-1][0])}" cy="{_y(line[-1][1])}" r="2.5"/>'


def _upright(at: float, classes: str) -> str:
    return f'<line class="{classes}" x1="{_x(at)}" x2="{_x(at)}" y2="100%"/>'


def _x(at: float) -> str:
    return f"{at:.1%}"


def _y(at: float) -> str:
    return f"{1 - at:.1%}"
