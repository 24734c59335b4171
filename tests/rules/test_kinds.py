"""Kinds of fault and of false alarm, each at several sizes and logging cadences."""

import random
from math import exp, log

import pytest

from tests.rules.curve_families import descent, incidents, noise
from tests.support import scenario
from tests.support.generated_runs import found, grpo, renamed, rows_of, supervised, switch, towards
from tests.support.scenario import eval_rows, loss_rows
from watcher.frameworks.steps import Trail
from watcher.frameworks.translator import Translator
from watcher.model.rows import GIB, Memory, Row

CADENCES = pytest.mark.parametrize(("every", "rows"), [(1, 600), (20, 100), (500, 20)])


def around(level, sigma, seed=0):
    rng = random.Random(seed)
    return lambda _: level + rng.gauss(0, sigma)


def of_any_trainer(log):
    return Translator(Trail(), any_trainer=True).rows(log)


IDLE = {
    "a gain of 3% at chance": lambda: {
        "loss": towards(0.7, 0.672, 10),
        "noise": 0.008,
        "evals": {"eval_loss": towards(0.693, 0.67)},
    },
    "a gain of 3% on guessing tokens": lambda: {"loss": towards(10.9, 10.6, 20), "noise": 0.003},
    "half right, while the loss falls": lambda: {
        "loss": towards(0.7, 0.3),
        "evals": {"eval_loss": around(0.71, 0.005), "eval_accuracy": around(0.5, 0.005)},
    },
    "half right, as the eval loss comes down to a guess and F1 leaps": lambda: {
        "loss": towards(0.9, 0.69, 12),
        "evals": {
            "eval_loss": towards(1.2, 0.695, 12),
            "eval_accuracy": around(0.5, 0.005),
            "eval_f1": switch(0.15, 0.0, 0.667),
        },
    },
    "an area under the ROC curve of a half": lambda: {
        "loss": towards(0.7, 0.3),
        "evals": {"eval_loss": around(0.7, 0.005), "eval_roc_auc": around(0.5, 0.012)},
    },
    "half right on a small eval set, with no eval loss": lambda: {
        "loss": towards(0.62, 0.2),
        "evals": {"eval_accuracy": around(0.505, 0.015, seed=78)},
    },
    "the majority class, but for an example now and then": lambda: {
        "loss": towards(1.3, 0.95, 15),
        "evals": {"eval_accuracy": lambda done: 0.585 if done in (0.1, 0.3) else 0.584},
    },
    "2% right among many classes": lambda: {
        "loss": towards(4.6, 4.1),
        "evals": {"eval_loss": towards(4.6, 4.8), "eval_accuracy": around(0.02, 0.003)},
    },
    "the majority class, as the loss comes down to it": lambda: {
        "loss": towards(1.1, 0.6, 12),
        "evals": {"eval_loss": towards(0.9, 0.6, 12), "eval_accuracy": 0.71429},
    },
    "an eval loss in half precision that never differs": lambda: {
        "loss": 2.1,
        "noise": 0.2,
        "evals": {"eval_loss": 2.083984375},
    },
    "a rate of 0 under a wild loss": lambda: {"loss": 5000, "noise": 2.5, "learning_rate": 0.0},
}


@CADENCES
@pytest.mark.parametrize("kind", IDLE)
def test_a_run_that_does_not_learn(kind, every, rows):
    [incident] = found(supervised(**IDLE[kind](), every=every, rows=rows), "not_learning")
    assert incident.step <= 0.6 * every * rows
    assert incident.is_open
    assert incident.fault.metric
    assert incident.fault.onset_step < incident.step


@CADENCES
def test_an_accuracy_that_was_reached_before_the_first_evaluation_is_healthy(every, rows):
    evals = {"eval_loss": around(0.7, 0.01), "eval_accuracy": around(0.78, 0.005)}
    log = supervised(towards(0.7, 0.1), evals=evals, every=every, rows=rows)
    assert found(log, "not_learning") == []


def test_a_classifier_that_falls_back_to_chance_did_learn():
    evals = {"eval_accuracy": switch(0.15, 0.5, switch(0.35, 0.9, around(0.5, 0.005)))}
    log = supervised(switch(0.35, towards(0.7, 0.2), 0.69), evals=evals, evaluations=8)
    assert found(log, "not_learning") == []


@pytest.mark.parametrize(("period", "shuffles"), [(5, False), (20, True), (300, False)])
def test_the_same_losses_in_every_epoch(period, shuffles):
    rng, epoch, losses = random.Random(0), noise("independent", period, 0.2, seed=0), []
    while len(losses) < 700:
        losses += rng.sample(epoch, period) if shuffles else epoch
    [(rule, _, step, end)] = scenario.incidents(loss_rows(losses, every=1))
    assert (rule, end) == ("not_learning", None)
    assert period < step <= period + 45


@pytest.mark.parametrize("seed", range(12))
def test_a_lucky_start_does_not_hide_that_the_weights_stand_still(seed):
    rng = random.Random(seed)
    epoch = [round(rng.uniform(0.8, 2.5), 4) for _ in range(50)]
    assert [each[0] for each in scenario.incidents(loss_rows(epoch * 2))] == ["not_learning"]
    log = supervised(3.3, noise=0.06, every=1, rows=60, seed=seed, learning_rate=0.0)
    assert len(found(log, "not_learning")) == 1


@pytest.mark.parametrize(
    ("end", "rate", "count"), [(11.1, 2e-4, 1), (10.5, 2e-4, 0), (11.1, 3e-6, 0)]
)
def test_a_warm_up_excuses_a_language_model_that_gains_or_has_hardly_moved(end, rate, count):
    warm_up = {"learning_rate": lambda done: rate * done}
    log = supervised(towards(10.9, end), noise=0.002, every=2, **warm_up)
    assert len(found(log, "not_learning", max_steps=50_000)) == count


def test_a_loss_printed_with_two_decimals_may_repeat():
    losses = [2.3] * 8 + [round(each, 2) for each in descent(200, seed=0, start=2.3)]
    assert scenario.incidents(loss_rows(losses)) == []


def test_the_decay_of_the_rate_stands_in_for_max_steps():
    log = supervised(10.8, noise=0.001, rows=20, learning_rate=lambda done: 1.01 - done)
    assert [each.step <= 100 for each in found(log, "not_learning", max_steps=None)] == [True]


@pytest.mark.parametrize("level", [0.3, 0.0003])
def test_a_plateau_is_healthy_in_a_log_that_starts_late(level):
    log = supervised(level, noise=0.2, rows=300, evals={"eval_loss": around(level, level / 200)})
    assert scenario.incidents(rows_of(log[100:]), max_steps=3000) == []


@pytest.mark.parametrize("every", [1, 10, 100])
@pytest.mark.parametrize("seed", range(3))
def test_a_small_step_that_lasts(seed, every):
    losses = descent(450, seed)
    losses[200:] = [1.16 * each for each in losses[200:]]
    [incident] = found(
        [{"step": n * every, "loss": x} for n, x in enumerate(losses, 1)], "loss_divergence"
    )
    assert incident.fault.good_step <= 200 * every < incident.step
    assert incident.step <= 203 * every + max(200, 12 * every)


def test_a_small_step_is_not_worth_telling_once_nearly_all_of_the_loss_is_gone():
    losses = descent(450, seed=0, sigma=0.01, start=5, end=0.05)
    losses[300:] = [1.16 * each for each in losses[300:]]
    assert incidents(loss_rows(losses)) == []


@pytest.mark.parametrize("seed", range(3))
def test_near_zero_two_hard_batches_are_quiet_and_a_blow_up_is_told_at_once(seed):
    factors = noise("independent", 300, 0.8, seed)
    calm = [(0.004 + 2 * exp(-n / 12)) * each for n, each in enumerate(factors)]
    assert incidents(loss_rows([*calm, 1.1, 0.9, *calm[-50:]], every=1)) == []
    blown = [*calm, 1.1, *calm[-15:], *[0.4 + 2 * 0.8**n for n in range(40)]]
    assert 316 < incidents(loss_rows(blown, every=1))[0][2] <= 323


def test_a_short_spike_in_a_smooth_loss_that_is_logged_at_every_step():
    losses = descent(400, seed=0, start=log(2), end=0.2)
    losses[350:352] = [1.6 * each for each in losses[350:352]]
    assert [each[::2] for each in incidents(loss_rows(losses, every=1))] == [("loss_spike", 351)]


@pytest.mark.parametrize("before", [{}, {"adv_loss": 0.0}])
def test_a_new_term_lifts_the_loss_harmlessly_unless_it_blows_up(before):
    def opened(term):
        log = [{"step": 10 * n, "loss": x} | before for n, x in enumerate(descent(200, 0), 1)]
        for row in log[100:]:
            row.update(adv_loss=term, loss=row["loss"] + term)
        return [step for _, _, step, _ in incidents(rows_of(log))]

    assert (opened(0.2), opened(1.0), opened(30.0)) == ([], [], [1010])


@pytest.mark.parametrize(("jump", "steps"), [(0, []), (3, [1400])])
def test_a_new_term_that_ramps_up_explains_only_its_own_rise(jump, steps):
    log = [{"step": 10 * n, "loss": x} for n, x in enumerate(descent(200, 0), 1)]
    for n, row in enumerate(log[100:], 1):
        term = 1.2 * min(1, n / 25)
        row.update(loss_kd=term, loss=row["loss"] + term + jump * (n >= 40))
    assert [each[2] for each in incidents(rows_of(log))] == steps


@pytest.mark.parametrize(
    ("scores", "count"),
    [
        ([0.1875, 0.195, 0.078, 0.117, 0.1875, 0.1875, 0.117, 0.117], 0),
        ([0.1875, 0.195, 0.15, 0.117, 0.1, 0.08, 0.07, 0.06], 1),
    ],
)
def test_a_score_beside_a_loss_at_its_best_may_swing_but_not_slide(scores, count):
    losses = [1.9957, 1.9469, 1.959, 1.9522, 1.9525, 1.9473, 1.9502, 1.9481]
    rows = eval_rows(every=20, eval_loss=losses, eval_mean_token_accuracy=scores)
    assert len(incidents(rows, max_steps=160)) == count


def test_overfitting_when_evaluations_are_few():
    rows = eval_rows(eval_loss=[0.61, 0.47, 0.54, 0.6])
    assert [each[2] for each in incidents(rows, max_steps=1000)] == [400]


@pytest.mark.parametrize("name", ["metrics/mAP50(B)", "coco/bbox_mAP", "metrics/mAP_0.5"])
def test_a_detectors_map_is_judged(name):
    log = [{"step": n, name: each} for n, each in enumerate([0.5, 0.8, 0.7, 0.6, 0.5], 1)]
    assert [each[0] for each in incidents(of_any_trainer(log))] == ["eval_regression"]


@pytest.mark.parametrize(("reward", "count"), [(0.1, 1), (0.5, 1), (1.0, 0)])
def test_a_reward_that_settles_on_a_bonus_is_no_mastered_task(reward, count):
    figures = {"reward_std": towards(0.1, 0, 40), "frac_reward_zero_std": towards(0.3, 1, 40)}
    log = grpo(0.5, rows=80, every=10, reward=towards(reward / 2, reward, 40), **figures)
    assert len(found(log, "rl_collapse")) == count


@pytest.mark.parametrize(("right", "count"), [(0.0, 1), (1.0, 0)])
def test_a_format_bonus_of_one_is_told_by_the_reward_for_right_answers(right, count):
    figures = {
        "reward": towards(0.3, 1 + right, 40),
        "rewards/format_reward/mean": towards(0.3, 1, 40),
        "rewards/accuracy_reward/mean": towards(0, right, 40),
        "reward_std": towards(0.4, 0, 40),
        "frac_reward_zero_std": towards(0.3, 1, 40),
    }
    assert len(found(grpo(0.5, rows=80, every=10, **figures), "rl_collapse")) == count


@pytest.mark.parametrize(
    ("kl", "count"), [(towards(2, -60, 2), 1), (towards(0, -2.5, 9), 1), (around(0.5, 2), 0)]
)
def test_a_kl_that_stays_negative(kl, count):
    log = renamed(grpo(0.5, kl=kl), {"reward": "objective/scores", "kl": "objective/kl"})
    assert len(found(log, "rl_collapse")) == count


def test_the_losses_of_trls_ppo_trainers():
    assert rows_of([{"step": 1, "loss/policy_avg": -0.02}])[0].loss == -0.02
    assert of_any_trainer([{"step": 1, "ppo/loss/total": 0.07}])[0].loss == 0.07


@pytest.mark.parametrize("work", ["batch-size", "completions/mean_length"])
@pytest.mark.parametrize(("growth", "count"), [(3, 0), (1, 1)])
def test_steps_that_slow_because_each_does_more(work, growth, count):
    log = [
        {
            "step": n,
            "reward": 0.5,
            "step_time": 30 if n > 100 else 10,
            work: 60.5 * growth ** (n > 100),
        }
        for n in range(1, 400)
    ]
    assert len(incidents(of_any_trainer(log))) == count


def memory_rows(readings):
    return [Row(10 * n, {}, memory=(each,)) for n, each in enumerate(readings, 1)]


@pytest.mark.parametrize(("used", "count"), [(lambda n: 10 + n / 2, 1), (towards(9, 32, 0.1), 0)])
def test_steady_growth_is_a_leak_with_no_capacity(used, count):
    rows = memory_rows(Memory("GPU memory", used(n) * GIB) for n in range(80))
    assert len(incidents(rows, max_steps=2000)) == count


def test_what_others_hold_of_the_card_lowers_the_ceiling():
    def count(outside):
        return len(incidents(memory_rows([Memory("GPU", 40 * GIB, 80 * GIB, outside=outside)])))

    assert (count(2 * GIB), count(39 * GIB)) == (0, 1)


@pytest.mark.parametrize(("retries", "steps"), [([0, 0, 1, 3, 4], [40]), ([2, 2, 3, 3, 3], [])])
def test_an_allocator_that_keeps_retrying(retries, steps):
    rows = memory_rows(Memory("GPU", 50 * GIB, 80 * GIB, alloc_retries=each) for each in retries)
    assert [each[2] for each in incidents(rows)] == steps
