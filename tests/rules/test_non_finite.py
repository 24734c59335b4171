from math import inf, nan

import pytest

from tests.rules.curve_families import incidents, judge
from tests.support.scenario import noisy
from watcher.model.rows import RlKeys, Row
from watcher.rules.base import Context
from watcher.rules.catalog import Rules
from watcher.rules.settings import RuleSettings

HEALTHY = [(loss, 1.0) for loss in noisy(1.2, 30)]


def training(pairs, every=10, **extra):
    """Rows from (loss, gradient norm)."""
    rl = RlKeys(reward="reward") if "reward" in extra else None
    return [
        Row(n * every, {"loss": loss, **extra}, loss=loss, grad_norm=gradient, rl=rl)
        for n, (loss, gradient) in enumerate(pairs, 1)
    ]


def without_gradient(pairs):
    return [(loss, None) for loss, _ in pairs]


def evaluation(step, **values):
    return [Row(step, values, evals=values)]


def only_fault(*batches):
    (incident,) = judge(*batches).row_incidents.incidents
    return incident.fault


@pytest.mark.parametrize("loss", [nan, inf, -inf])
def test_a_loss_that_is_not_finite_is_critical_at_once(loss):
    rows = training([*HEALTHY, (loss, nan), (loss, nan)])
    assert incidents(rows) == [("non_finite", "critical", 310, None)]
    assert only_fault(rows).good_step == 300


def test_the_filtered_form_began_a_row_before_it_shows():
    rows = training([*HEALTHY, (0.98, nan), (0.0, nan), (0.0, nan)])
    assert incidents(rows) == [("non_finite", "critical", 320, None)]
    assert only_fault(rows).good_step == 300
    assert "gradient norm of NaN" in only_fault(rows).message


def test_without_a_gradient_norm_the_last_finite_row_is_not_trusted():
    rows = training(without_gradient([*HEALTHY, (0.98, nan), (0.0, nan)]))
    assert incidents(rows) == [("non_finite", "critical", 320, None)]
    assert only_fault(rows).good_step == 300


@pytest.mark.parametrize(("gradient", "step"), [(nan, 32), (0.0, 35), (1.41, 35), (None, 35)])
def test_death_with_a_row_for_every_step(gradient, step):
    rows = training(HEALTHY + [(0.0, gradient)] * 10, every=1)
    assert incidents(rows) == [("non_finite", "critical", step, None)]


@pytest.mark.parametrize(("gradient", "step"), [(nan, 10), (0.0, 30), (None, 30)])
def test_dead_from_the_start(gradient, step):
    assert incidents(training([(0.0, gradient)] * 9)) == [("non_finite", "critical", step, None)]


def test_a_gradient_that_stays_infinite_means_no_learning():
    rows = training(HEALTHY + [(1.2, inf)] * 9)
    assert incidents(rows) == [("non_finite", "critical", 350, None)]
    assert only_fault(rows).good_step == 300


@pytest.mark.parametrize(
    "pairs",
    [
        pytest.param([(1.2, inf)] * 16 + HEALTHY + [(1.2, nan)] + HEALTHY, id="fp16 overflow"),
        pytest.param([*HEALTHY, (0.0, nan), *HEALTHY], id="overflow in the forward pass"),
        pytest.param(HEALTHY + [(0.0, 0.0)] * 3 + HEALTHY, id="masked batches"),
        pytest.param(
            HEALTHY + [(0.0, 0.0)] * 4 + HEALTHY + [(0.0, 0.0)] * 7 + HEALTHY,
            id="data that is often masked",
        ),
    ],
)
def test_quiet_with_a_row_for_every_step(pairs):
    assert incidents(training(pairs, every=1)) == []


def test_a_few_nan_gradients_are_quiet():
    assert incidents(training([(1.2, nan)] * 3 + HEALTHY + [(1.2, nan)] + HEALTHY)) == []


@pytest.mark.parametrize("gradient", [0.001, None])
def test_converging_to_zero_is_quiet(gradient):
    losses = [0.9, 0.3, 0.05, 0.004, 0.0002, 0.0001] + [0.0] * 40
    assert incidents(training([(loss, gradient) for loss in losses])) == []


def test_grpo_may_sit_at_zero_and_overflow():
    pairs = [(0.0, inf)] * 8 + [(0.0, 0.0)] * 20 + [(0.0, nan)] + [(-0.02, 0.3), (0.0, 0.2)] * 9
    assert incidents(training(pairs, every=1, reward=0.4)) == []


def test_grpo_is_known_by_its_gradient_when_it_logs_no_reward():
    assert incidents(training([(0.0, 0.3)] * 20 + [(0.0001 * n, 0.3) for n in range(40)])) == []


def test_grpo_can_still_die():
    rows = training([(0.0, 0.3)] * 20 + [(0.0, nan)] * 5, reward=0.4)
    assert incidents(rows) == [("non_finite", "critical", 220, None)]


def test_a_dead_run_is_nothing_else():
    rows = training([*HEALTHY, (40.0, nan)] + [(0.0, nan)] * 20)
    before = evaluation(300, eval_loss=1.1, eval_accuracy=0.9)
    after = evaluation(510, eval_loss=nan, eval_accuracy=0.0)
    assert incidents(rows[:30], before, rows[30:], after) == [("non_finite", "critical", 320, None)]


def test_recovery_takes_longer_after_a_relapse():
    rows = training(HEALTHY + [(nan, 1.0), *HEALTHY[:5]] * 10)
    assert incidents(rows) == [
        ("non_finite", "critical", 310, 340),
        ("non_finite", "critical", 370, None),
    ]


def test_an_eval_loss_that_turns_nan_is_critical_until_it_is_finite():
    batches = [evaluation(100 * n, eval_a_loss=x) for n, x in enumerate([1.0, nan, nan, 0.9], 1)]
    assert incidents(*batches) == [("non_finite", "critical", 200, 400)]
    assert (only_fault(*batches).metric, only_fault(*batches).good_step) == ("eval_a_loss", 100)


def test_an_eval_loss_that_never_worked_spares_the_weights_and_mutes_nothing():
    rows = training([*HEALTHY, (5.0, 1.0)])
    batches = rows[:20], evaluation(200, eval_loss=nan), rows[20:]
    assert incidents(*batches) == [
        ("non_finite", "warning", 200, None),
        ("loss_spike", "warning", 310, None),
    ]
    assert judge(*batches).row_incidents.incidents[0].fault.good_step is None


def with_component(values):
    rows = training(HEALTHY)
    for row, value in zip(rows, values, strict=True):
        row.values["aux_loss"] = value
    return rows


def test_a_component_that_stays_nan_is_a_warning():
    rows = with_component([0.1] * 10 + [nan] * 20)
    assert incidents(rows) == [("non_finite", "warning", 130, None)]
    assert only_fault(rows).metric == "aux_loss"


def test_a_component_missing_from_some_batches_is_quiet():
    assert incidents(with_component([0.1, nan, nan] * 10)) == []


def test_nan_in_something_that_is_no_loss_is_quiet():
    assert incidents(training(HEALTHY, kl=nan)) == []


def test_switched_off():
    rules = Rules(non_finite=RuleSettings(enabled=False))
    assert incidents(training([*HEALTHY, (nan, nan)]), rules=rules) == []
    assert "non_finite" not in judge().blind(Context(rules=rules))


def test_blind_until_a_loss_is_logged():
    assert "logging_steps" in judge().blind(Context())["non_finite"]
    assert "non_finite" not in judge(training(HEALTHY)).blind(Context())


SETTLED = [0.9, 0.3, 0.05, *noisy(0.008, 40, 0.1)]


@pytest.mark.parametrize("gradient", [0.0, 1.41, None])
@pytest.mark.parametrize(
    "losses",
    [
        pytest.param([*noisy(0.5, 40), 0.005, 0.5, 0.5], id="a dip shortly before"),
        pytest.param([*noisy(0.5, 40), 0.005], id="a dip just before"),
        pytest.param(SETTLED, id="a level that is low, but far from rounding to zero"),
    ],
)
def test_a_loss_that_falls_to_zero_and_stays_has_not_converged(losses, gradient):
    before = [(loss, None if gradient is None else 1.0) for loss in losses]
    assert incidents(training(before + [(0.0, gradient)] * 50 + before[-1:], every=1)) == []
    rows = training(before + [(0.0, gradient)] * 150, every=1)
    assert incidents(rows) == [("non_finite", "critical", len(losses) + 101, None)]
    assert only_fault(rows).good_step == len(losses)


def test_a_converged_run_whose_gradient_vanishes_is_dead():
    rows = training([(loss, 0.01) for loss in (0.9, 0.05, 0.0004, 0.0002)] + [(0.0, 0.0)] * 20)
    assert incidents(rows) == [("non_finite", "critical", 150, None)]
    assert only_fault(rows).good_step == 40


@pytest.mark.parametrize(
    "pairs",
    [
        pytest.param([(0.9, None), (0.004, None)], id="converged within a row"),
        pytest.param([(0.9, 0.0), (0.05, 0.0), (0.0002, 0.0)], id="a norm that is always 0"),
        pytest.param([(0.9, 1.0), (0.004, 0.3), (0.0, 0.0), (0.001, 0.2)], id="a hinge loss"),
        pytest.param([(0.9, 1.0), *[(0.0001, 0.01)] * 9, (0.2, 3.0)], id="one last hard batch"),
    ],
)
def test_zero_for_good_after_converging(pairs):
    gradient = pairs[-1][1] and (0.0 if (0.0, 0.0) in pairs else 0.001)
    found = incidents(training(pairs + [(0.0, gradient)] * 60))
    assert [each for each in found if each[0] == "non_finite"] == []


def test_a_rounding_error_below_zero_does_not_excuse_a_later_zero():
    rows = training([*HEALTHY, (-1e-7, 1.0), *HEALTHY, (0.0, 0.0)])
    assert incidents(rows) == [("non_finite", "critical", 620, None)]


@pytest.mark.parametrize("last", [0.002, 0.012, 0.025])
def test_long_means_that_come_down_to_zero_have_converged(last):
    losses = [0.4, 0.06, 0.04, 1.2 * last, last, 0.0, 0.0, 0.0, 0.0, 0.006, 0.0, 0.0]
    assert incidents(training([(loss, None) for loss in losses], every=500)) == []


def test_a_zero_with_a_tiny_gradient_was_rounded():
    assert incidents(training([(0.7, 2.0), (0.2, 1.0)] + [(0.0, 0.0004)] * 9, every=100)) == []


def test_a_reward_beside_an_ordinary_loss_does_not_excuse_a_zero():
    rows = training(without_gradient([*HEALTHY, (0.0, nan)]), reward=0.4)
    assert ("non_finite", "critical", 310, None) in incidents(rows)


def test_a_lower_rate_is_advised_for_nan_and_not_for_a_bare_zero():
    assert only_fault(training([*HEALTHY, (nan, nan)])).lower_rate
    assert not only_fault(training([*HEALTHY, (0.0, 0.0)])).lower_rate
