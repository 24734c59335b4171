import math

import pytest

from watcher.model.curve import Chart, Span
from watcher.present.charts.layout import Band, Key, lay_out


def chart(values, **marks):
    return Chart(metric="loss", points=[(10 * i, v) for i, v in enumerate(values)], **marks)


def labels(ticks):
    return [tick.label for tick in ticks]


def test_ticks_are_round_numbers_at_their_own_height():
    layout = lay_out(chart([0.1, 0.2, 0.3, 0.4, 0.5]))
    assert labels(layout.y_ticks) == ["0.1", "0.2", "0.3", "0.4", "0.5"]
    assert [tick.at for tick in layout.y_ticks] == pytest.approx([y for _, y in layout.lines[0]])
    assert labels(layout.x_ticks) == ["0", "10", "20", "30", "40"]


@pytest.mark.parametrize(
    ("values", "log"),
    [([3, 2, 1], False), ([2, 1, 900, 1], True), ([2, -1, 900, 1], False), ([0, 0, 0], False)],
)
def test_the_scale_is_logarithmic_where_a_peak_would_flatten_the_rest(values, log):
    assert lay_out(chart(values)).log is log


def test_a_speed_is_drawn_from_zero():
    assert lay_out(chart([10.0, 10.2], kind="speed")).y_ticks[0].label == "0"


def test_a_dead_loss_lies_on_the_floor_of_a_log_scale():
    layout = lay_out(chart([2.0, 1.0, 1.0, 900.0, 0.0]))
    assert layout.log
    assert layout.y_ticks[0] == (layout.lines[0][-1][1], "0")


def test_the_line_breaks_where_the_value_is_not_finite():
    layout = lay_out(chart([1, 2, math.nan, math.inf, 3]))
    assert [len(line) for line in layout.lines] == [2, 1]
    assert layout.bands == [Band(0.5, 0.75, "gap")]
    assert layout.legend == [Key("gap", "Infinity or NaN")]


def test_incidents_and_checkpoints_are_marked_and_named():
    spans = [Span("loss_spike", 10, 20, False), Span("non_finite", 30, None, True)]
    layout = lay_out(chart([1] * 5, incidents=spans, checkpoint_steps=[20, 99], last_good_step=20))
    assert layout.bands == [Band(0.25, 0.5, "warning", True), Band(0.75, 1, "critical", True)]
    assert (layout.checkpoints, layout.last_good) == ([0.5], 0.5)
    assert labels(layout.legend)[:3] == [
        "non_finite at 30",
        "loss_spike at 10",
        "last good checkpoint at 20",
    ]


def test_a_close_up_reaches_back_to_a_near_checkpoint_but_not_to_a_distant_one():
    points = [(1000, 1.0), (1100, 2.0)]
    near = lay_out(Chart(metric="loss", points=points, last_good_step=900))
    assert (near.last_good, near.lines[0][0][0]) == (0, 0.5)
    far = lay_out(Chart(metric="loss", points=points, last_good_step=100))
    assert far.last_good is None
    assert labels(far.legend) == ["last good checkpoint at 100 (off the chart)"]


def test_an_incident_from_before_the_chart_has_no_onset_on_it():
    spans = [Span("old", -50, -40, False), Span("lasting", -5, None, False)]
    assert lay_out(chart([1, 2], incidents=spans)).bands == [Band(0, 1, "warning", False)]
