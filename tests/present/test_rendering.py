import io
import math
from xml.etree import ElementTree

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.support.views import ODD_NAMES
from watcher.model.curve import Chart, Span
from watcher.present.charts.layout import lay_out
from watcher.present.charts.png import HEIGHT, WIDTH, render_png
from watcher.present.charts.svg import render_sparkline, render_svg

steps = st.integers(-5, 50) | st.integers(0, 2**63)
charts = st.builds(
    Chart,
    metric=st.sampled_from(ODD_NAMES),
    points=st.lists(st.tuples(steps, st.floats()), max_size=8),
    incidents=st.lists(
        st.builds(Span, st.sampled_from(ODD_NAMES), steps, st.none() | steps, st.booleans()),
        max_size=3,
    ),
    checkpoint_steps=st.lists(steps, max_size=3),
    last_good_step=st.none() | steps,
)


def of(*values, **marks):
    return Chart(metric="loss", points=list(enumerate(values)), **marks)


def picture(chart):
    return Image.open(io.BytesIO(render_png(chart)))


@settings(derandomize=True, deadline=None, max_examples=200)
@given(charts)
@example(of(-1.7e308, 1.7e308))
@example(of(5e-324, 5e-324, 1.7e308, 0.0))
@example(of(5e-324, 1e-323))
@example(of(1.0, 1.0000000000000002))
def test_any_chart_stays_inside_its_frame_and_is_well_formed_svg(chart):
    layout = lay_out(chart)
    places = [at for line in layout.lines for point in line for at in point]
    places += [tick.at for tick in layout.x_ticks + layout.y_ticks] + layout.checkpoints
    assert all(-1e-9 <= at <= 1 + 1e-9 for at in places)
    assert all(0 <= band.start <= band.end <= 1 for band in layout.bands)
    assert len({tick.label for tick in layout.y_ticks}) == len(layout.y_ticks)
    assert len(layout.y_ticks) >= 2 or not layout.lines
    assert ElementTree.fromstring(render_svg(layout)).get("aria-label").startswith(layout.title)
    assert ElementTree.fromstring(render_sparkline([v for _, v in chart.points])).tag == "svg"


@settings(derandomize=True, deadline=None, max_examples=15)
@given(charts)
@example(of())
@example(of(1.0))
@example(of(math.nan, math.inf))
def test_any_chart_is_a_png(chart):
    assert picture(chart).size == (WIDTH, HEIGHT)


@pytest.mark.parametrize(
    ("marks", "channel"),
    [({"incidents": [Span("non_finite", 1, None, True)]}, 0), ({"last_good_step": 1}, 1)],
)
def test_the_png_marks_the_onset_in_red_and_the_last_good_checkpoint_in_green(marks, channel):
    def stands_out(chart):
        plot = picture(chart).crop((WIDTH // 3, HEIGHT // 4, 2 * WIDTH // 3, HEIGHT // 2))
        colours = [colour for _, colour in plot.getcolors(WIDTH * HEIGHT)]
        return any(colour[channel] - sorted(colour)[1] > 40 for colour in colours)

    assert stands_out(of(3.0, 2.0, 1.0, **marks))
    assert not stands_out(of(3.0, 2.0, 1.0))


def test_the_lettering_of_a_png_is_legible_on_a_phone():
    title = picture(of(3.0, 2.0)).crop((0, 0, WIDTH, 60)).convert("L")
    _, top, _, bottom = title.point(lambda grey: grey < 128).getbbox()
    assert (bottom - top) * 340 / WIDTH >= 10
