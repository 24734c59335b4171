import random
from math import nan

import pytest

from tests.support.generated_runs import found, grpo, renamed, rows_of, supervised, switch, towards
from tests.support.scenario import judge
from watcher.history.curves import progress_metric, start_to_end
from watcher.model.incident import Severity
from watcher.rules.catalog import Rules
from watcher.rules.settings import SensitivitySettings

CADENCES = pytest.mark.parametrize(("every", "rows"), [(1, 300), (10, 60), (500, 30)])
CUT_OFF, ACCURACY, FORMAT = "completions/clipped_ratio", "rewards/ok/mean", "rewards/format/mean"
VERL = {"reward": "critic/score/mean", "kl": "actor/kl_loss", "entropy": "actor/entropy"}
TRL_PPO = {"reward": "objective/scores", "kl": "objective/kl"}
LLAMA_FACTORY_PPO = {"reward": "reward", "loss": "loss"}
OLD_GRPO = {name: name for name in ("reward", "reward_std", "kl", "loss", "entropy")}


def alerts(log, **context):
    return found(log, "rl_collapse", **context)


def sometimes(value, usual, share):
    rng = random.Random(0)
    return lambda _: value if rng.random() < share else usual


FAULTS = {
    "the reward has fallen": {"success": switch(0.25, 0.7, 0)},
    "there is no reward signal": {"success": 0},
    "the KL has exploded": {"success": 0.5, "kl": switch(0.25, 0.05, 200)},
    "the KL is NaN": {"success": 0.5, "kl": nan},
    "the reward is NaN": {"success": 0.5, "reward": nan},
    "completions are cut off": {"success": 0.3, "reward": 0.3, CUT_OFF: 1.0},
    "the policy has stopped exploring": {
        "success": switch(0.15, 0.3, 0.55),
        "variety": switch(0.15, 1, 0.002),
        "entropy": switch(0.15, 1, 0.003),
    },
    "one reward was given up": {
        "success": 0.5,
        "reward": 1.0,
        ACCURACY: switch(0.25, 0.2, 0.0),
        FORMAT: switch(0.25, 0.8, 1.0),
    },
}
HEALTHY = {
    "improves": {"success": towards(0.2, 0.7)},
    "one prompt a step": {"success": 0.5, "prompts": 1},
    "a hard task": {"success": towards(0.08, 0.2), "prompts": 1},
    "mastered": {"success": towards(0.3, 1.05, 8), "entropy": towards(2, 0.01, 12)},
    "nearly mastered": {"success": towards(0.3, 0.96, 8), "entropy": towards(2, 0.01, 12)},
    "easy from the start": {"success": towards(0.9, 0.99)},
    "never stops, and earns more": {"success": towards(0.1, 0.9, 15), CUT_OFF: 1.0},
    "lone spikes of the KL": {"success": 0.5, "kl": sometimes(1e5, 0.1, 0.05)},
    "a lone NaN KL": {"success": 0.5, "kl": sometimes(nan, 0.1, 0.05)},
    "one reward takes off late": {"success": 0.5, ACCURACY: switch(0.6, 0.0, 0.5), FORMAT: 0.5},
}


@CADENCES
@pytest.mark.parametrize("sign", FAULTS)
def test_each_sign_is_one_incident_in_the_first_half(sign, every, rows):
    for seed in range(2):
        [incident] = alerts(grpo(**FAULTS[sign], every=every, rows=rows, seed=seed))
        assert incident.fault.headline == sign
        assert incident.step <= every * rows * 0.6
        assert incident.is_open
        assert incident.fault.advice


@pytest.mark.parametrize(
    ("fault", "onset"),
    [
        (FAULTS["the policy has stopped exploring"], 45),
        (FAULTS["one reward was given up"], 75),
        (FAULTS["one reward was given up"] | {"kl": nan}, 75),  # a harmless sign shows first
        (FAULTS["completions are cut off"] | {CUT_OFF: switch(0.25, 0.1, 1.0)}, 75),
    ],
)
def test_a_sign_of_harm_gives_the_step_before_it(fault, onset):
    [incident] = alerts(grpo(**fault, every=1, rows=300))
    assert onset / 2 < incident.fault.good_step <= onset


@CADENCES
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy(name, every, rows):
    for seed in range(2):
        log = grpo(**HEALTHY[name], every=every, rows=rows, seed=seed)
        assert alerts(log) == alerts(renamed(log, OLD_GRPO)) == []


@pytest.mark.parametrize("every", [1, 10, 500])
def test_a_reward_that_is_lost_at_any_row(every):
    rows = 120 if every == 1 else 30
    for onset in range(2, rows // 2, 1 + rows // 100):
        log = grpo(switch(onset / rows, 0.8, 0), every=every, rows=rows, prompts=8)
        [incident] = alerts(log)
        assert onset * every <= incident.step <= onset * every + max(50, 4 * every)
        assert (incident.fault.good_step or 0) < onset * every


@pytest.mark.parametrize("names", [VERL, TRL_PPO, LLAMA_FACTORY_PPO, OLD_GRPO])
def test_other_frameworks(names):
    [incident] = alerts(renamed(grpo(switch(0.5, 0.7, 0.05)), names))
    assert incident.fault.metric == names["reward"]
    assert incident.fault.severity is Severity.CRITICAL
    assert 80 <= incident.fault.good_step < 100


@pytest.mark.parametrize(("offset", "scale"), [(-2, 2), (-0.7, 1), (0, 100)])
def test_rewards_on_any_scale(offset, scale):
    def scaled(success):
        log = renamed(grpo(success, prompts=8), OLD_GRPO)
        for row in log:
            row.update(reward=offset + scale * row["reward"], reward_std=scale * row["reward_std"])
        return log

    assert len(alerts(scaled(switch(0.5, 0.7, 0.1)))) == 1
    assert alerts(scaled(towards(0.3, 0.7))) == alerts(scaled(towards(0.3, 1.05, 8))) == []


def test_a_kl_that_is_summed_over_a_completion_may_be_large():
    assert alerts(renamed(grpo(0.5, kl=towards(0, 40)), TRL_PPO)) == []
    assert len(alerts(renamed(grpo(0.5, kl=switch(0.5, 20, 900)), TRL_PPO))) == 1


def test_an_older_log_shows_cut_offs_by_a_mean_length_that_sticks():
    def count(length):
        log = grpo(0.3, reward=0.3, length=length)
        return len(alerts(renamed(log, OLD_GRPO | {"length": "completion_length"})))

    assert count(switch(0.2, towards(180, 250), 256.0)) == 1
    assert count(towards(180, 250)) == count(7.0) == 0


def test_a_dpo_margin_that_is_lost():
    def dpo(margin):
        rng = random.Random(0)
        return supervised(0.5, **{"rewards/margins": lambda done: margin(done) + rng.gauss(0, 0.1)})

    [incident] = alerts(dpo(switch(0.5, towards(0, 2), -0.1)))
    assert incident.fault.metric == "rewards/margins"
    assert alerts(dpo(towards(0, 2))) == alerts(dpo(towards(0, 0.01))) == []


def test_a_collapse_with_every_sign_is_one_incident_that_ends_when_the_reward_is_back():
    def during(trouble, usual):
        return lambda done: trouble if 0.3 < done < 0.7 else usual

    log = grpo(during(0, 0.7), rows=400, kl=during(50, 0.05), **{CUT_OFF: during(1.0, 0.1)})
    [incident] = alerts(log)
    assert 120 < incident.step < 140 < 280 < incident.end_step < 320


def test_a_checkpoint_is_in_doubt_as_soon_as_the_reward_is_down():
    rows = rows_of(grpo(switch(0.5, 0.8, 0), prompts=8))
    assert judge(rows[:99]).doubted_after() is None
    assert 90 < judge(rows[:104]).doubted_after() < 100


def test_settings():
    def count(**settings):
        rules = Rules(rl_collapse=SensitivitySettings(**settings))
        return len(alerts(grpo(switch(0.5, 0.9, 0.6), every=10, rows=60), rules=rules))

    assert (count(), count(sensitivity="high"), count(sensitivity="high", enabled=False)) == (
        0,
        1,
        0,
    )


def test_an_rl_run_goes_by_its_reward_and_a_preference_run_by_its_loss():
    rows = rows_of(renamed(grpo(0.5, reward=switch(0.5, 0.25, 0.75)), VERL))
    curves = judge(rows[:3], rows[3:]).curves.named
    assert progress_metric(curves) == "critic/score/mean"
    assert start_to_end(curves["critic/score/mean"]) == "0.25 at the start, 0.75 at the end"
    curves = judge(rows_of(supervised(0.5, **{"rewards/margins": 1.0}))).curves.named
    assert progress_metric(curves) == "loss"
    assert "rewards/margins" in curves
