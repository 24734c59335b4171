import random
from math import log, nan

import pytest

from tests.support.generated_runs import found, grpo, supervised, switch, towards
from watcher.rules.catalog import Rules
from watcher.rules.not_learning.rule import NotLearningSettings

CADENCES = pytest.mark.parametrize(("every", "rows"), [(1, 400), (10, 100), (500, 20)])
LEARNING = towards(3, 1)


def alerts(log, **context):
    return found(log, "not_learning", **context)


def wobbling(level, noise, seed=0):
    rng = random.Random(seed)
    return lambda done: (level(done) if callable(level) else level) * (1 + rng.gauss(0, noise))


FAULTS = {
    "learning rate has been 0": {"loss": 2.0, "learning_rate": 0.0},
    "gradient norm has been 0": {"loss": 2.0, "grad_norm": 0.0},
    "11.93 on every row": {"loss": 11.93, "noise": 0},
    "ln 2": {"loss": log(2), "noise": 0, "rewards/margins": 0.0},
    "to the last digit": {"loss": 2.0, "noise": 0.3, "evals": {"eval_loss": 2.0123456789}},
    "guessing tokens": {"loss": 10.8, "noise": 0.005},
    "2 classes": {"loss": 0.695, "noise": 0.005, "evals": {"eval_loss": switch(0.15, 0.69, 0.7)}},
    "one class": {"loss": towards(0.7, 0.47, 60), "evals": {"eval_accuracy": 0.82}},
    "eval_matthews_correlation": {
        "loss": towards(0.7, 0.5, 60),
        "evals": {"eval_matthews_correlation": 0.0},
    },
    "eval_wer was still 100": {"loss": towards(10, 3, 20), "evals": {"eval_wer": 100.0}},
}
HEALTHY = {
    "learns": {"loss": LEARNING},
    "levels off at once": {"loss": towards(3, 1, 30)},
    "very noisy": {"loss": towards(1.2, 1), "noise": 0.4},
    "flat, noisy, and its evals improve": {
        "loss": 1.1,
        "noise": 0.1,
        "evals": {"eval_loss": wobbling(towards(1.12, 1.08, 2), 0.001)},
    },
    "flat, noisy, and first evaluated late": {
        "loss": 1.1,
        "noise": 0.1,
        "evals": {"eval_loss": towards(1.12, 1.08)},
        "evaluations": 2,
    },
    "levels off at ln 2": {"loss": towards(3, log(2), 30), "noise": 0.01},
    "settles on the floor that label smoothing sets": {
        "loss": switch(0.3, LEARNING, 0.1985),
        "noise": 0,
    },
    "a classifier that starts slowly": {"loss": switch(0.3, 0.69, 0.4), "noise": 0.01},
    "a small eval set, scored alike from the first": {
        "loss": towards(0.7, 0.05),
        "evals": {"eval_accuracy": 0.9},
    },
    "a translation scores 0 at first": {
        "loss": 0.3,
        "noise": 0.1,
        "evals": {"eval_bleu": switch(0.5, 0.0, 2.0)},
        "evaluations": 5,
    },
    "words come late": {"loss": towards(10, 1), "evals": {"eval_wer": switch(0.35, 1.0, 0.5)}},
    "an eval loss in bfloat16 levels off": {
        "loss": LEARNING,
        "evals": {"eval_loss": switch(0.2, 1.03125, 1.0234375)},
    },
    "an eval loss rounds to 0": {"loss": LEARNING, "evals": {"eval_loss": switch(0.2, 0.3, 0.0)}},
    "the last of the schedule rounds to 0": {
        "loss": LEARNING,
        "learning_rate": switch(0.9, 1e-7, 0.0),
    },
    "converged, with no gradient": {
        "loss": switch(0.5, LEARNING, 1e-4),
        "grad_norm": switch(0.5, 1.0, 0.0),
    },
}


@CADENCES
@pytest.mark.parametrize("sign", FAULTS)
def test_each_sign_is_one_incident_in_the_first_half(sign, every, rows):
    for seed in range(3):
        [incident] = alerts(supervised(**FAULTS[sign], every=every, rows=rows, seed=seed))
        assert incident.step <= every * rows / 2
        assert incident.is_open
        assert sign in incident.fault.message
        assert incident.fault.advice
        assert incident.fault.good_step is None  # every checkpoint is as good as the first


@CADENCES
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy(name, every, rows):
    for seed in range(5):
        assert alerts(supervised(**HEALTHY[name], every=every, rows=rows, seed=seed)) == []


@CADENCES
@pytest.mark.parametrize("figure", ["learning_rate", "grad_norm"])
def test_a_zero_that_begins_at_any_row(figure, every, rows):
    for onset in [*range(2, 12), rows // 2]:
        log = supervised(LEARNING, every=every, rows=rows, **{figure: switch(onset / rows, 1, 0)})
        [incident] = alerts(log)
        assert incident.fault.onset_step == onset * every
        assert incident.step <= onset * every + max(40, 5 * every)


def test_a_certain_sign_does_not_wait_for_a_share_of_the_run():
    log = supervised(2.0, every=1, learning_rate=0.0)
    assert [each.step for each in alerts(log, max_steps=10_000)] == [40]
    assert [each.step for each in alerts(log, max_steps=None)] == [40]


def test_updates_that_fp16_skips_at_the_start_are_not_a_zero_rate():
    log = supervised(LEARNING, every=1, learning_rate=switch(0.16, 0.0, 1e-4))
    assert alerts(log) == []


def test_a_nan_gradient_is_left_to_non_finite():
    assert alerts(supervised(2.0, learning_rate=0.0, grad_norm=nan)) == []


def test_a_figure_that_is_always_0_in_a_run_that_learns_is_not_measured():
    assert alerts(supervised(towards(3, 1, 30), every=1, grad_norm=0.0, learning_rate=0.0)) == []


def test_an_eval_that_freezes_while_the_loss_falls_blames_the_evaluation():
    evals = {"eval_loss": lambda done: LEARNING(min(done, 0.3))}
    [incident] = alerts(supervised(LEARNING, evals=evals))
    assert (incident.fault.onset_step, incident.step) == (600, 1000)
    assert "other weights" in incident.fault.advice


def test_a_level_loss_with_no_evals_is_reported_where_it_is_steady():
    [incident] = alerts(supervised(2.6, noise=0.005))
    assert 800 <= incident.step <= 1000
    assert alerts(supervised(2.6, noise=0.005), max_steps=None) == []


def test_it_resolves_once_the_run_takes_off():
    [incident] = alerts(supervised(switch(0.6, 10.8, 7.0), noise=0.005))
    assert incident.step < 1200 <= incident.end_step < 1400


def test_a_loss_that_comes_down_to_a_guess_has_not_recovered():
    evals = {"eval_loss": switch(0.15, 0.69, 0.7)}
    [incident] = alerts(supervised(towards(0.74, 0.69, 8), noise=0.001, evals=evals))
    assert incident.is_open


def test_a_classifier_at_chance_need_not_have_been_evaluated_often():
    log = supervised(0.695, noise=0.005, evals={"eval_accuracy": 0.5}, evaluations=3)
    assert [each.step <= 1000 for each in alerts(log)] == [True]


def test_a_score_that_never_moves_while_the_loss_falls():
    [incident] = alerts(supervised(LEARNING, evals={"eval_accuracy": 0.509174}))
    assert incident.fault.metric == "eval_accuracy"


def test_two_evaluations_that_barely_differ_outweigh_a_noisy_loss():
    evals = {"eval_loss": towards(2.136, 2.134)}
    [incident] = alerts(supervised(17.5, noise=0.05, every=1, rows=125, evals=evals, evaluations=5))
    assert incident.step <= 62
    assert incident.fault.metric == "eval_loss"


def test_an_rl_run_has_no_gradient_only_if_its_rewards_differ():
    [incident] = alerts(grpo(0.5, grad_norm=0.0))
    assert "though the rewards differ" in incident.fault.message
    assert alerts(grpo(towards(0.3, 1.1, 10))) == []


def test_settings():
    def steps(**settings):
        rules = Rules(not_learning=NotLearningSettings(**settings))
        return [each.step for each in alerts(supervised(2.6, noise=0.002, rows=100), rules=rules)]

    assert (steps(), steps(after=0.8), steps(enabled=False)) == ([400], [800], [])
