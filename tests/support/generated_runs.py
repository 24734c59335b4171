"""Families of generated training logs, as their trainers name the figures."""

import random
from math import exp, sqrt

from tests.support.scenario import judge
from watcher.frameworks.steps import Trail
from watcher.frameworks.translator import Translator


def rows_of(log):
    return Translator(Trail()).rows(log)


def found(log, rule, **context):
    """The rule's incidents in a run that ends with this log, unless `max_steps` says otherwise."""
    history = judge(rows_of(log), **{"max_steps": log[-1]["step"]} | context)
    assert not history.failures
    return [each for each in history.row_incidents.incidents if each.fault.rule == rule]


def supervised(loss, *, rows=200, every=10, noise=0.03, seed=0, evals=None, evaluations=10, **more):
    """`loss`, `evals` and the other figures are constants, or functions of the share done."""
    rng, log = random.Random(seed), []
    for n in range(1, rows + 1):
        done = n / rows
        row = {"loss": _at(loss, done) * exp(rng.gauss(0, noise)), "step": n * every}
        figures = {"learning_rate": 1e-4, "grad_norm": rng.lognormvariate(0, 0.3)} | more
        log.append(row | {name: _at(value, done) for name, value in figures.items()})
        if evals and n % (rows // evaluations) == 0:
            log.append(
                {name: _at(value, done) for name, value in evals.items()} | {"step": n * every}
            )
    return log


def grpo(success, *, rows=200, every=1, prompts=4, seed=0, variety=1.0, **more):
    """Rewards of 0 or 1, eight completions a prompt, and prompts of unequal difficulty."""
    rng, log = random.Random(seed), []
    groups = min(prompts * every, 48)
    for n in range(1, rows + 1):
        done = n / rows
        chance = min(max(_at(success, done), 0.0), 1.0)
        means = [_group_mean(rng, chance, _at(variety, done)) for _ in range(groups)]
        spread = sum(sqrt(mean * (1 - mean)) for mean in means) / groups
        row = {
            "step": n * every,
            "loss": rng.gauss(0, 0.01),
            "grad_norm": spread,
            "learning_rate": 1e-6,
            "reward": sum(means) / groups,
            "reward_std": spread,
            "frac_reward_zero_std": sum(mean in (0, 1) for mean in means) / groups,
            "kl": 0.05 * done * rng.lognormvariate(0, 1),
            "entropy": 0.8 - 0.4 * done,
            "completions/clipped_ratio": 0.2 * rng.random(),
        }
        log.append(row | {name: _at(value, done) for name, value in more.items()})
    return log


def renamed(log, names):
    """With only these figures, under another framework's names."""
    return [{"step": row["step"]} | {new: row[old] for old, new in names.items()} for row in log]


def switch(at, before, after):
    return lambda done: _at(before if done < at else after, done)


def towards(start, end, pace=5):
    return lambda done: end + (start - end) * exp(-pace * done)


def _group_mean(rng, chance, variety):
    if 0 < chance < 1:
        chance = rng.betavariate(2 * variety * chance, 2 * variety * (1 - chance))
    return sum(rng.random() < chance for _ in range(8)) / 8


def _at(figure, done):
    return figure(done) if callable(figure) else figure
