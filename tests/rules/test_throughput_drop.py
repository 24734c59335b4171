import math
import random
from itertools import accumulate, product

import msgspec
import pytest

from tests.support.scenario import incidents, judge
from watcher.model.curve import STEP_RATE
from watcher.model.rows import Row
from watcher.rules.base import Context
from watcher.rules.catalog import Rules
from watcher.rules.settings import SensitivitySettings
from watcher.rules.throughput_drop import ThroughputDrop


def timed(gaps, first_step=10, clock=float):
    """A row every ten steps, after each of these numbers of seconds."""
    times = accumulate(gaps, initial=0.5)
    next(times)
    return [Row(first_step + 10 * n, {}, seconds=clock(time)) for n, time in enumerate(times)]


def spans(*batches, **settings):
    rules = Rules(throughput_drop=SensitivitySettings(**settings))
    return [(step, end) for _, _, step, end in incidents(*batches, rules=rules)]


def from_checkpoints(gaps):
    rows = [Row(0, {}, seconds=0.5), *timed(gaps)]
    return [rows[each.index].step for each in ThroughputDrop(coarse=True).judge(rows, Context())]


def test_a_lasting_slowdown_is_one_warning_that_resolves():
    history = judge(timed([5] * 30 + [20] * 10 + [5] * 30))
    (incident,) = history.row_incidents.incidents
    assert (incident.step, incident.end_step) == (330, 500)
    fault = incident.fault
    assert fault.message == "Speed is down 75% since step 300: 0.5 steps/s against a usual 2."
    assert (fault.metric, fault.value, fault.normal, fault.good_step) == (STEP_RATE, 0.5, 2, None)
    assert (330, 0.5) in incident.trace


def test_a_gradual_slide_does_not_become_the_new_normal():
    assert len(spans(timed([30] * 200 + [30 * 1.005**n for n in range(200)]))) == 1


def test_a_slowdown_shows_through_noise_and_saves():
    rng = random.Random(0)
    gaps = [30 * rng.lognormvariate(0, 0.15) + 60 * (n % 10 == 0) for n in range(400)]
    ((step, end),) = spans(timed(gaps[:200] + [2 * gap for gap in gaps[200:]]))
    assert 2000 < step <= 2200
    assert end is None


@pytest.mark.parametrize(
    "gaps",
    [
        pytest.param([300, 120, 60] + [30] * 50, id="warm-up"),
        pytest.param([30] * 20 + [3600] + [30] * 20, id="one pause"),
        pytest.param([30] * 20 + [3600, 900] + [30] * 20, id="an evaluation, then a save"),
        pytest.param([30, 300] * 50, id="a save every other row"),
        pytest.param([0.7, 0.7, 0.7, 0.7, 90] * 400, id="long saves between quick rows"),
        pytest.param([0.1] * 150 + [0.3] * 30 + [0.1] * 50, id="a tiny run on a busy machine"),
        pytest.param([3] * 3000 + [9] * 20 + [3] * 50, id="two minutes lost in hours"),
    ],
)
def test_healthy(gaps):
    assert spans(timed(gaps)) == []


@pytest.mark.parametrize("spread", [0.1, 0.3, 0.6])
def test_uneven_steps_are_the_runs_own_noise(spread):
    rng = random.Random(1)
    assert spans(timed([30 * rng.lognormvariate(0, spread) for _ in range(3000)])) == []


def test_a_clock_of_whole_seconds():
    assert spans(timed([1.3] * 2000, clock=math.floor)) == []
    assert len(spans(timed([0.4] * 1000 + [0.8] * 500, clock=math.floor))) == 1


@pytest.mark.parametrize("told_by", ["duration", "clock"])
def test_time_spent_evaluating_is_not_slowness(told_by):
    rows = []
    for row in timed([30] * 20 + [330] * 10):
        rows.append(row)
        if row.step >= 200 and told_by == "duration":
            rows.append(Row(row.step, {}, eval_seconds=300.0))
        elif row.step >= 200:
            rows.append(Row(row.step, {}, seconds=row.seconds + 300))
    assert spans(rows) == []


@pytest.mark.parametrize(("tokens_per_row", "count"), [(3000, 0), (1000, 1)])
def test_slower_steps_are_fine_if_they_hold_more_tokens(tokens_per_row, count):
    rows = timed([30] * 20 + [90] * 20)
    for row, tokens in zip(rows, accumulate([1000] * 20 + [tokens_per_row] * 20), strict=True):
        row.tokens = tokens
    assert len(spans(rows)) == count


def test_a_relaunch_has_its_own_speed():
    assert spans(timed([30] * 20), timed([90] * 20, first_step=210)) == []


def test_a_relaunch_that_runs_steadily_ends_the_incident():
    ((step, end),) = spans(timed([30] * 20 + [90] * 5), timed([30] * 20, first_step=260))
    assert step < 260 < end


def test_a_flapping_speed_is_one_incident():
    assert spans(timed([30] * 30 + ([90] * 6 + [30] * 6) * 20)) == [(330, None)]


def test_a_slower_flap_is_not_announced_a_third_time():
    assert len(spans(timed([30] * 30 + ([90] * 6 + [30] * 30) * 20))) == 2


def test_a_logged_rate_serves_where_there_is_no_clock():
    rates = [900, 900, 900, 300] * 10 + [400] * 10
    assert spans([Row(10 * n, {}, rate=rate) for n, rate in enumerate(rates, 1)]) == [(420, None)]


def test_sensitivity_and_off():
    mild, severe = timed([30] * 20 + [38] * 20), timed([30] * 20 + [50] * 20)
    assert not spans(mild)
    assert spans(mild, sensitivity="high")
    assert spans(severe)
    assert not spans(severe, sensitivity="low")
    assert not spans(severe, enabled=False)


def test_blind_with_only_a_summary_row_for_a_clock():
    reasons = judge([Row(10, {}), Row(10, {}, seconds=60.0)]).blind(Context())
    assert "include_num_input_tokens_seen=True" in reasons["throughput_drop"]
    assert "throughput_drop" not in judge(timed([1, 1])).blind(Context())


def test_checkpoint_times_show_a_slowdown():
    assert from_checkpoints([3.5, 3.9, 9.7, 15.8, 16.1]) == [50]


@pytest.mark.parametrize(
    "gaps",
    [
        pytest.param([600, 600, 600, 86400, 600, 600, 600], id="a resume"),
        pytest.param([1700, 1800, 2200, 3000, 5200], id="a shared machine"),
        pytest.param([0] * 9, id="equal"),
        pytest.param([0.002] * 4 + [600] * 5, id="copied, then resumed"),
        pytest.param([15] * 4 + [3600] * 5, id="copied slowly, then resumed"),
        pytest.param([5, 5, 5, -60, 50, 50, -90, 50], id="out of order"),
    ],
)
def test_checkpoint_times_that_mean_nothing(gaps):
    assert from_checkpoints(gaps) == []


@pytest.mark.parametrize("coarse", [False, True])
def test_odd_numbers_raise_nothing(coarse):
    odd = [math.nan, math.inf, -math.inf, 0.0, -5.0, 5e-324, 1e308, None]
    for field, value in product(["seconds", "tokens", "rate", "eval_seconds"], odd):
        rows = [Row(n, {}, rate=1.0) for n in range(9)] + timed([30] * 40)
        for row in rows[::7]:
            setattr(row, field, value)
        assert list(ThroughputDrop(coarse=coarse).judge(rows, Context())) == []


@pytest.mark.parametrize("size", [1, 7, 50])
def test_batches_do_not_matter(size):
    rng = random.Random(size)
    rows = timed([gap * rng.uniform(0.9, 1.1) for gap in ([1.5] * 150 + [5] * 20) * 2])
    cut = judge(*[rows[start : start + size] for start in range(0, len(rows), size)])
    whole = judge(rows)
    assert whole.row_incidents.incidents
    assert cut.rules.ThroughputDrop == whole.rules.ThroughputDrop
    assert cut.row_incidents == whole.row_incidents


def test_state_is_bounded():
    rule = judge(timed([3] * 10_000 + [9] * 10_000)).rules.ThroughputDrop
    assert len(msgspec.msgpack.encode(rule)) < 4000


@pytest.mark.parametrize("laps", [30, 300, 3000])
@pytest.mark.parametrize("spread", [0.0, 0.1])
@pytest.mark.parametrize("shape", ["speed", "step time", "ratio"])
def test_an_even_slide_to_a_tenth_is_reported_before_two_thirds_are_lost(shape, spread, laps):
    slowness = {
        "speed": lambda share: 1 / (1 - 0.9 * share),
        "step time": lambda share: 1 + 9 * share,
        "ratio": lambda share: 10**share,
    }[shape]
    rng = random.Random(laps)
    gaps = [30 * slowness(n / laps) * rng.lognormvariate(0, spread) for n in range(laps)]
    ((step, end),) = spans(timed(gaps))
    assert slowness(step / 10 / laps) < 3 or laps == 30
    assert end is None


@pytest.mark.parametrize("spread", [0.1, 0.2])
def test_lucky_first_laps_are_not_the_usual_speed(spread):
    rngs = map(random.Random, range(30))
    runs = [timed([30 * rng.lognormvariate(0, spread) for _ in range(300)]) for rng in rngs]
    assert sum(bool(spans(rows)) for rows in runs) == 0
