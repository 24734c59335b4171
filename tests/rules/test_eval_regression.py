import random

import pytest

from tests.support.scenario import eval_rows, incidents, judge, loss_rows, noisy
from watcher.model.rows import RlKeys
from watcher.rules.base import Context
from watcher.rules.catalog import Rules
from watcher.rules.eval_names import direction
from watcher.rules.eval_regression import EvalSettings

OVERFIT = [2.0, 1.3, 1.0, 1.12, 1.18, 1.3, 1.4, 1.5]


def opened(rows, **settings):
    found = incidents(rows, rules=Rules(eval_regression=EvalSettings(**settings)))
    return [step for rule, _, step, _ in found if rule == "eval_regression"]


def blind(rows, **settings):
    rules = Rules(eval_regression=EvalSettings(**settings))
    return judge(rows, rules=rules).blind(Context(rules=rules)).get("eval_regression")


def test_overfitting_points_at_the_best_evaluation():
    rows = eval_rows(eval_loss=OVERFIT)
    assert incidents(rows) == [("eval_regression", "warning", 600, None)]
    fault = judge(rows).row_incidents.incidents[0].fault
    assert fault.message == "eval_loss has worsened to 1.3 from its best of 1 at step 300."
    assert (fault.metric, fault.good_step) == ("eval_loss", 300)


@pytest.mark.parametrize(("worse", "step"), [(1.15, 500), (1.3, 400), (2.0, 300)])
def test_a_larger_regression_needs_fewer_evaluations(worse, step):
    assert opened(eval_rows(eval_loss=[1.5, 1.0] + [worse] * 5)) == [step]


@pytest.mark.parametrize(
    "metrics",
    [
        pytest.param({"eval_loss": [1.0, 0.8, 1.1, 0.75, 0.7]}, id="one bad evaluation"),
        pytest.param({"eval_loss": [1.0, 0.8, 0.82, 0.84, 0.85, 0.85]}, id="a slight rise"),
        pytest.param({"eval_loss": noisy(1.0, 60, 0.05)}, id="a noisy plateau"),
        pytest.param({"eval_wer": [40, 30, 25, 21, 20]}, id="a falling WER"),
        pytest.param({"eval_bleu": [0.01, 0.004, 0.002, 0.003]}, id="a score near zero"),
        pytest.param({"eval_gen_len": [90, 50, 20, 20, 200, 200]}, id="no direction"),
        pytest.param(
            {"eval_loss": [0.3, 0.34, 0.35, 0.35], "eval_f1": [0.8, 0.82, 0.84, 0.85]},
            id="loss a little up while quality improves",
        ),
    ],
)
def test_healthy(metrics):
    assert incidents(eval_rows(**metrics)) == []


@pytest.mark.parametrize("scale", [1, 100])
def test_a_falling_score(scale):
    assert opened(eval_rows(eval_accuracy=[x * scale for x in (0.8, 0.9, 0.78, 0.76)])) == [400]


def test_many_metrics_are_one_incident_that_ends_when_all_are_back():
    rows = eval_rows(
        eval_wer=[20, 60, 60, 20, 19], eval_loss=[1, 2, 2, 2, 0.9], eval_f1=[0.9, 0.3, 0.9, 0.9, 1]
    )
    assert incidents(rows) == [("eval_regression", "warning", 200, 500)]
    assert judge(rows).row_incidents.incidents[0].fault.message == (
        "eval_loss has worsened to 2 from its best of 1 at step 100, and 2 more got worse too."
    )


def test_eval_sets_in_rows_of_their_own_are_one_incident():
    rows = eval_rows(eval_a_loss=OVERFIT) + eval_rows(eval_b_loss=OVERFIT)
    assert opened(sorted(rows, key=lambda row: row.step)) == [600]


def test_evaluating_the_reloaded_best_model_is_no_recovery():
    rows = eval_rows(eval_loss=OVERFIT) + eval_rows(every=800, eval_loss=[1.0])
    assert incidents(rows) == [("eval_regression", "warning", 600, None)]


def test_tolerance_and_patience_are_taken_as_given():
    rows = eval_rows(eval_loss=OVERFIT)
    assert opened(rows, tolerance=0.05, patience=1) == [400]
    assert opened(rows, tolerance=0.35, patience=2) == [800]
    assert opened(rows, patience=5) == [800]
    assert opened(rows, tolerance=0.6) == []
    assert opened(rows, enabled=False) == []


def test_the_config_gives_or_overrides_a_direction():
    assert opened(eval_rows(eval_mine=OVERFIT), metrics={"eval_mine": "min"}) == [600]
    assert opened(eval_rows(eval_loss=OVERFIT), metrics={"eval_loss": "off"}) == []
    assert opened(eval_rows(eval_loss=[1, 2, 3, 4]), metrics={"eval_loss": "max"}) == []


@pytest.mark.parametrize(
    ("goal", "names"),
    [
        ("min", "loss wer cer per ppl accuracy_set_loss loss_per_token yahma/alpaca_loss"),
        ("max", "accuracy rouge-l rougeLsum rouge1 bleu-4 macro-avg-f1score rewards/accuracies"),
        ("max", "top1 top-5 pass@1 pass_at_k win_rate hit_rate@10 hits@3 qwk rewards/margins"),
        ("min", "lpips smape top5_error error_top5"),
        ("off", "top1_prob rewards/rejected passages"),
        ("off", "gen_len num_tokens logps/chosen reward_std f1_threshold tokens_per_row power"),
    ],
)
def test_direction_from_the_name(goal, names):
    assert [name for name in names.split() if direction(f"eval_{name}") != goal] == []


def test_blind_names_the_setting():
    assert "eval_strategy" in blind(loss_rows([1.0]))
    assert "rules.eval_regression.metrics" in blind(eval_rows(eval_mine=[1]))
    assert "eval_wre" in blind(eval_rows(eval_wer=[1]), metrics={"eval_wre": "min"})
    assert blind(eval_rows(eval_wer=[1])) is None
    assert blind(loss_rows([1.0]), enabled=False) is None


def test_a_metric_without_a_direction_is_named_beside_a_healthy_one():
    rows = eval_rows(eval_loss=[1.0, 0.9], eval_score=[0.9, 0.1])
    assert "{eval_score: max}" in blind(rows)
    assert blind(rows, metrics={"eval_score": "max"}) is None
    assert blind(rows, metrics={"eval_score": "off"}) is None


def test_lengths_counts_and_diagnostics_are_no_blind_spot():
    names = "loss gen_len num_tokens entropy logps/chosen rewards/rejected completions/mean_length"
    assert blind(eval_rows(**{f"eval_{name}": [1.0] for name in names.split()})) is None


def noisy_plateau(seed):
    return [0.3, 0.4, 0.5, 0.6, *noisy(0.7, 56, 0.06, seed)]


def test_a_noisy_plateau_does_not_flap_and_seldom_warns_once_its_noise_is_known():
    runs = [opened(eval_rows(eval_f1=noisy_plateau(seed))) for seed in range(50)]
    assert max(map(len, runs)) <= 1
    assert sum(step > 2000 for steps in runs for step in steps) <= 2


@pytest.mark.parametrize("seed", range(5))
def test_a_fall_from_a_noisy_plateau_shows_and_stays_open(seed):
    rows = eval_rows(eval_f1=noisy_plateau(seed) + noisy(0.45, 20, 0.1, seed))
    _, _, step, end = incidents(rows)[-1]
    assert 6000 < step <= 6500
    assert end is None


def test_a_metric_that_has_recovered_must_fall_further_to_be_news_again():
    relapse = [1.0] * 60 + [1.13] * 3
    assert opened(eval_rows(eval_loss=relapse * 2)) == [6300]
    assert opened(eval_rows(eval_loss=relapse + [1.0] * 60 + [1.2] * 3)) == [6300, 12600]


@pytest.mark.parametrize(
    "losses",
    [
        [0.41, 0.47, 0.5],
        [0.5, 0.4, 0.55],
        [0.5, 0.4, 0.44, 0.49],
        [0.6, 0.5, 0.4, 0.56],
    ],
)
@pytest.mark.parametrize("f1", [[0.8, 0.803, 0.802, 0.804], [0.8, 0.79, 0.8, 0.78]])
def test_overfitting_in_a_run_with_few_evaluations(losses, f1):
    rows = eval_rows(eval_loss=losses, eval_f1=f1[: len(losses)])
    assert [each[2] for each in incidents(rows, max_steps=rows[-1].step)] == [rows[-1].step]
    assert incidents(rows, max_steps=10_000) == []


def test_a_loss_that_drifts_up_while_quality_improves_is_quiet_until_that_ends():
    losses = [0.9, 0.6] + [0.4 * 1.03**n for n in range(30)]
    errors = [0.6 * 0.98 ** min(n, 25) for n in range(32)]
    assert opened(eval_rows(eval_loss=losses, eval_wer=errors)) == [2900]


def test_a_loss_that_shoots_up_is_reported_whatever_improves():
    rows = eval_rows(eval_loss=[0.5, 0.4, 0.5, 0.7], eval_accuracy=[0.7, 0.75, 0.8, 0.85])
    assert opened(rows) == [400]


def test_the_perfect_recall_of_a_model_with_one_answer_is_no_best():
    rows = eval_rows(eval_loss=[0.69, 0.6] + [0.5] * 8, eval_recall=[1.0, 0.9] + [0.7] * 8)
    assert opened(rows) == []
    assert opened(rows, metrics={"eval_recall": "max"}) == [300]
    assert opened(eval_rows(eval_recall=[0.9, 0.3])) == [200]


def test_one_class_among_many_is_noise():
    steady = {f"eval_iou_{n}": [0.6] * 4 for n in range(8)}
    assert opened(eval_rows(eval_iou_rare=[0.3, 0.1, 0.1, 0.1], **steady)) == []


@pytest.mark.parametrize("seed", range(10))
def test_near_zero_a_wobble_is_quiet_and_a_real_rise_is_not(seed):
    rng = random.Random(seed)
    losses = [0.1, 0.01] + [rng.uniform(0.0001, 0.0009) for _ in range(3)]
    assert opened(eval_rows(eval_loss=losses)) == []
    assert opened(eval_rows(eval_loss=[*losses, 0.05])) == [600]


def test_the_eval_loss_of_a_policy_is_not_judged():
    (first,) = loss_rows([0.0])
    first.rl = RlKeys(reward="reward", spread="reward_std")
    rising = [0.001, 0.002, 0.004, 0.008]
    assert opened([first, *eval_rows(eval_loss=rising, eval_reward=[0.7, 0.8, 0.8, 0.8])]) == []
    assert opened([first, *eval_rows(eval_loss=rising, eval_reward=[0.7, 0.8, 0.2, 0.1])]) == [300]
