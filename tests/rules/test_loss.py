import random
from math import exp

import pytest

from tests.rules.curve_families import incidents, judge
from tests.support.scenario import loss_rows, noisy
from watcher.history.history import History
from watcher.model.rows import RlKeys
from watcher.rules.base import Context
from watcher.rules.catalog import Rules
from watcher.rules.settings import SensitivitySettings

FLAT = noisy(1.2, 40)
OFF = SensitivitySettings(enabled=False)


def times(factors, losses):
    return [factor * loss for factor, loss in zip(factors, losses, strict=True)]


def batch_noise(count, sigma, seed=0):
    rng = random.Random(seed)
    return [exp(rng.gauss(0, sigma)) for _ in range(count)]


def fault_of(losses, **rows):
    (incident,) = judge(loss_rows(losses, **rows)).row_incidents.incidents
    return incident.fault


def with_epochs(rows, per_epoch):
    for n, row in enumerate(rows, 1):
        row.epoch = n / per_epoch
    return rows


HEALTHY = {
    "a steep first descent": times([0.3 + 11 * 0.6**n for n in range(80)], noisy(1, 80)),
    "wide batch noise": batch_noise(2000, 0.5),
    "drops at each epoch": noisy(0.9, 50) + noisy(0.4, 50, 0.04) + noisy(0.1, 50, 0.08),
    "a wobble near zero": [0.7**n + 0.0002 for n in range(40)] + [0.004, 0.0001, 0.0002] * 9,
    "a plateau with no spread": [0.6931] * 50 + [0.6932] + [0.6931] * 50,
    "a slightly harder stretch of data": FLAT + noisy(1.28, 40) + FLAT,
    "GRPO about zero": [0.0] * 5 + [x - 1 for x in noisy(1, 200, 0.3)],
    "a likelihood that goes below zero": [x - n / 20 for n, x in enumerate(noisy(2, 200))],
}


@pytest.mark.parametrize("every", [1, 10, 500])
@pytest.mark.parametrize("shape", HEALTHY)
def test_healthy(shape, every):
    assert incidents(loss_rows(HEALTHY[shape], every)) == []


def test_one_easy_first_batch_is_quiet():
    assert incidents(loss_rows([0.1, 0.9, 0.3, 1.4, 0.6, *batch_noise(60, 0.5)], every=1)) == []


def test_a_bump_that_starts_each_epoch_is_quiet():
    losses = times(([1] * 19 + [1.8]) * 6, noisy(1, 120))
    assert incidents(with_epochs(loss_rows(losses), 20)) == []


def test_a_jump_that_starts_with_an_epoch_and_stays_is_not():
    rows = with_epochs(loss_rows(noisy(1, 39) + noisy(1.8, 30)), 20)
    assert incidents(rows) == [("loss_divergence", "critical", 420, None)]


def test_mild_spikes_that_keep_coming_become_ordinary_but_a_large_one_still_shows():
    losses = times(([1] * 29 + [1.8]) * 8 + [1] * 9 + [8], noisy(1, 250))
    assert [step for _, _, step, _ in incidents(loss_rows(losses))] == [300, 600, 2500]


def test_a_spike_that_heals_is_one_warning():
    losses = [*FLAT, 5.2, 3.8, *FLAT]
    assert incidents(loss_rows(losses)) == [("loss_spike", "warning", 410, 510)]
    fault = fault_of([1.23] * 40 + [5.2])
    assert fault.message == "Loss jumped to 5.2; about 1.23 was normal."
    assert (fault.metric, fault.value, fault.good_step) == ("loss", 5.2, 400)


def test_a_spike_is_measured_against_the_runs_own_noise():
    assert incidents(loss_rows([*noisy(1, 40, 0.01), 1.5])) == [
        ("loss_spike", "warning", 410, None)
    ]
    assert incidents(loss_rows([*batch_noise(40, 0.2), 1.5])) == []


def test_a_spike_does_not_excuse_the_next():
    found = incidents(loss_rows([*FLAT, 30.0, *FLAT[:12], 1.8, *FLAT]))
    assert [(rule, step) for rule, _, step, _ in found] == [
        ("loss_spike", 410),
        ("loss_spike", 540),
    ]


def test_a_burst_is_one_incident():
    losses = FLAT + [4.0, *FLAT[:5]] * 6 + FLAT
    assert incidents(loss_rows(losses)) == [("loss_spike", "warning", 410, 790)]


def test_a_burst_is_wider_in_rows_when_every_step_is_logged():
    losses = FLAT + [4.0, *FLAT[:30]] * 4 + FLAT
    assert incidents(loss_rows(losses, every=1)) == [("loss_spike", "warning", 41, 184)]


def test_a_lasting_jump_escalates_and_never_becomes_normal():
    rows = loss_rows(FLAT + noisy(2.4, 500))
    assert incidents(rows[:45]) == [("loss_spike", "warning", 410, None)]
    assert incidents(rows) == [("loss_divergence", "critical", 410, None)]


def test_divergence_resolves_when_the_loss_is_back():
    rows = loss_rows(FLAT + noisy(2.4, 20) + FLAT)
    assert incidents(rows) == [("loss_divergence", "critical", 410, 690)]


@pytest.mark.parametrize("healthy_rows", range(1, 10))
def test_a_blow_up_in_the_first_ten_rows(healthy_rows):
    fault = fault_of(noisy(1.6, healthy_rows) + noisy(11, 15), every=1)
    assert (fault.rule, fault.severity.value) == ("loss_divergence", "critical")
    assert fault.good_step <= healthy_rows


def test_a_slow_climb_is_traced_back_to_its_start():
    losses = times([1] * 100 + [1.005**n for n in range(200)], noisy(1, 300))
    ((rule, severity, step, end),) = incidents(loss_rows(losses))
    assert (rule, severity, end) == ("loss_divergence", "critical", None)
    assert 1200 < step < 1500
    assert 900 < fault_of(losses).good_step < 1100


def test_a_climb_straight_after_the_first_descent():
    fault = fault_of([2.0, 1.1, 0.4, 0.3, 0.3] + [0.3 * 1.06**n for n in range(30)])
    assert (fault.rule, fault.severity.value) == ("loss_divergence", "critical")


def test_a_blow_up_began_with_the_creep_before_it():
    assert fault_of([1.2] * 40 + [1.27, 1.33, 1.39, 1.57, 3.75]).good_step == 400


def test_a_doubling_shows_through_wide_batch_noise():
    fault = fault_of(times([1] * 500 + [2] * 300, batch_noise(800, 0.3)), every=1)
    assert (fault.rule, fault.severity.value) == ("loss_divergence", "critical")
    assert 450 < fault.good_step <= 500


def test_a_loss_that_is_small_by_nature_is_still_judged():
    assert fault_of([*noisy(0.004, 40), 0.02]).rule == "loss_spike"


def test_grpo_shows_only_a_blow_up_and_says_so():
    losses = [0.02, -0.01, 0.0] * 20
    assert fault_of([*losses, 900.0]).message == "Loss jumped to 900; 1 or less was normal."
    assert "custom_rules" in judge(loss_rows(losses)).blind(Context())["loss_spike"]


@pytest.mark.parametrize(
    ("sensitivity", "caught"), [("high", [1.3, 1.5, 2]), ("normal", [1.5, 2]), ("low", [2])]
)
def test_sensitivity_to_spikes(sensitivity, caught):
    rules = Rules(loss_spike=SensitivitySettings(sensitivity=sensitivity))
    tried = [1.1, 1.3, 1.5, 2]
    assert [x for x in tried if incidents(loss_rows([1.0] * 40 + [x]), rules=rules)] == caught


def test_sensitivity_to_climbs():
    rows = loss_rows(times([1] * 40 + [1.005**n for n in range(200)], noisy(1, 240)))
    steps = [
        incidents(rows, rules=Rules(loss_divergence=SensitivitySettings(sensitivity=each)))[0][2]
        for each in ("high", "normal", "low")
    ]
    assert steps == sorted(set(steps))


def test_each_rule_can_be_switched_off_alone():
    rows = loss_rows([*FLAT, 5.0, *FLAT, *noisy(5, 20)])
    assert incidents(rows, rules=Rules(loss_spike=OFF)) == [
        ("loss_divergence", "critical", 890, None)
    ]
    assert incidents(rows, rules=Rules(loss_divergence=OFF)) == [
        ("loss_spike", "warning", 410, 490),
        ("loss_spike", "warning", 820, None),
    ]
    assert incidents(rows, rules=Rules(loss_spike=OFF, loss_divergence=OFF)) == []


def test_blind_until_a_loss_is_logged():
    blind = judge().blind(Context(rules=Rules(loss_spike=OFF)))
    assert "logging_steps" in blind["loss_divergence"]
    assert "loss_spike" not in blind
    assert "loss_divergence" not in judge(loss_rows(FLAT)).blind(Context())


@pytest.mark.parametrize(
    ("losses", "severity", "step"),
    [
        ([2.1, 1.7, 25, 24], "warning", 1500),
        ([2.1, 1.7, 1.5, 7.1], "warning", 2000),
        ([2.1, 1.7, 1.5, 7.1, 7.0, 7.0], "critical", 2000),
        ([2.1, 1.7, 1.5, 1.4, 1.35, 1.32, 1.3, 2.8, 2.8, 2.8], "critical", 4000),
    ],
)
def test_a_mean_over_500_steps_is_believed_at_once(losses, severity, step):
    assert [each[1:3] for each in incidents(loss_rows(losses, every=500))] == [(severity, step)]
    assert incidents(loss_rows(losses[: step // 500], every=1)) == []


def test_two_high_rows_of_500_steps_are_still_a_spike():
    rows = loss_rows([*FLAT, 5.0, 4.0, *FLAT], every=500)
    assert [each[:2] for each in incidents(rows)] == [("loss_spike", "warning")]


def test_an_easy_first_batch_is_not_a_mean():
    rows = loss_rows([0.3, 1.1, 1.0, 0.9], every=500)
    for row, step in zip(rows, (1, 500, 1000, 1500), strict=True):
        row.step = step
    assert incidents(rows) == []


@pytest.mark.parametrize("row", [40, 41])
def test_a_large_spike_on_a_smooth_curve_shows_where_two_epochs_meet(row):
    rows = with_epochs(loss_rows([*noisy(1, row - 1, 0.005), 2.6]), 20)
    assert incidents(rows) == [("loss_spike", "warning", 10 * row, None)]


def test_a_rounding_error_below_zero_is_not_grpo():
    rows = loss_rows([*FLAT, -1e-7, *FLAT, 2.5])
    assert incidents(rows) == [("loss_spike", "warning", 820, None)]
    assert "loss_spike" not in judge(rows).blind(Context())


@pytest.mark.parametrize(("keys", "count"), [({}, 1), ({"spread": "reward_std"}, 0)])
def test_a_reward_alone_does_not_make_it_a_policy_loss(keys, count):
    rows = loss_rows([*FLAT, 2.5])
    for row in rows:
        row.rl = RlKeys(reward="reward", **keys)
    history = judge(rows)
    assert len(history.row_incidents.incidents) == count
    assert "loss_spike" not in history.blind(Context())


def test_a_lower_rate_is_advised_only_for_a_loss_that_stays_up():
    assert not fault_of([*FLAT, 5.0]).lower_rate
    assert fault_of(FLAT + noisy(5, 20)).lower_rate


def with_norms(norms, losses=None, every=10):
    rows = loss_rows(losses or noisy(1.2, len(norms)), every)
    for row, norm in zip(rows, norms, strict=True):
        row.grad_norm = norm
    return rows


@pytest.mark.parametrize("every", [1, 10, 500])
@pytest.mark.parametrize("growth", [1.1, 2, 1000])
def test_a_gradient_norm_that_grows_and_stays(growth, every):
    norms = times([1] * 60 + [min(growth**n, 1e5) for n in range(100)] + [1e5] * 60, noisy(2, 220))
    (incident,) = judge(with_norms(norms, every=every)).row_incidents.incidents
    fault = incident.fault
    assert (fault.rule, fault.metric, fault.lower_rate) == ("loss_divergence", "grad_norm", True)
    assert incident.is_open
    assert norms[fault.good_step // every - 1] < 30


@pytest.mark.parametrize(
    "norms",
    [
        pytest.param(([2.0] * 9 + [11_000.0]) * 20, id="lone spikes"),
        pytest.param([2.0] * 40 + [900.0] * 4 + [2.0] * 40, id="a short burst"),
        pytest.param([1e-4] * 200 + [3.0] * 40, id="hard batches after convergence"),
        pytest.param([1.015**n for n in range(200)], id="twentyfold over the run"),
        pytest.param([3e5] * 100, id="always large"),
    ],
)
def test_harmless_gradient_norms(norms):
    assert incidents(with_norms(norms)) == []


def test_gradient_and_loss_are_one_incident_that_ends_when_both_are_back():
    norms = [1.0] * 40 + [1e4] * 80 + [1.0] * 40
    rows = with_norms(norms, FLAT + FLAT[:20] + noisy(5, 20) + FLAT + FLAT)
    assert incidents(rows) == [("loss_divergence", "critical", 470, 1360)]


def test_a_live_run_does_not_wait_out_a_stride_to_report_a_creep():
    rng, healthy = random.Random(1), 20_000
    levels = [(1 + 2 / (1 + n / 500)) * (1 + max(0, n - healthy) / 2000) for n in range(20_260)]
    rows = loss_rows([each * (1 + rng.gauss(0, 0.004)) for each in levels], every=1)
    history = History()
    for batch in (rows[:healthy], *([row] for row in rows[healthy:])):
        history.feed(batch, Context())
    assert [each.step for each in history.row_incidents.incidents] == [20_240]
