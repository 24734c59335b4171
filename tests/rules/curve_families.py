"""Generated losses, one for each step, and the rows that a Trainer would log of them."""

import random
from math import exp, log, log1p

from msgspec.structs import replace

from tests.support import scenario
from tests.support.scenario import loss_rows
from watcher.rules.catalog import Rules

NOISE_KINDS = ("independent", "correlated", "skewed")


def _as_if_learning(run):
    """A made-up flat loss is rightly `not_learning`, which these tests are not about."""

    def without(*batches, rules=None, **context):
        rules = rules or Rules()
        off = replace(rules.not_learning, enabled=False)
        return run(*batches, rules=replace(rules, not_learning=off), **context)

    return without


incidents, judge = _as_if_learning(scenario.incidents), _as_if_learning(scenario.judge)


def noise(kind, count, sigma, seed):
    """Factors about 1."""
    rng, carried, factors = random.Random(seed), 0.0, []
    for _ in range(count):
        fresh = rng.gauss(0, sigma)
        carried = 0.6 * carried + 0.8 * fresh
        skewed = log(rng.gammavariate(sigma**-2, sigma**2))
        factors.append(exp({"independent": fresh, "correlated": carried, "skewed": skewed}[kind]))
    return factors


def descent(count, seed, sigma=0.03, kind="independent", start=2.0, end=1.2):
    factors = noise(kind, count, sigma, seed)
    return [(end + (start - end) * exp(-n / 25)) * each for n, each in enumerate(factors)]


def logged(losses, every):
    """Each row is the mean of its steps."""
    starts = range(0, len(losses) - every + 1, every)
    return loss_rows([sum(losses[start : start + every]) / every for start in starts], every)


def classifier(steps, seed, classes, batch, wrong_labels):
    """Cross-entropy as the margin grows. An example with a wrong label costs the whole margin."""
    rng, losses = random.Random(seed), []
    for step in range(steps):
        margin = (3 + log(classes)) * (1 - exp(-((step / 110) ** 2)))
        total = 0.0
        for _ in range(batch):
            logit = rng.gauss(margin, 0.05 + margin / 4)
            total += log1p((classes - 1) * exp(-logit)) + logit * (rng.random() < wrong_labels)
        losses.append(total / batch)
    return losses


def sawtooth(steps, seed, height, period=50, rising=True):
    """`group_by_length`: each group of steps runs from the longest examples to the shortest."""
    phases = [step % period / (period - 1) for step in range(steps)]
    teeth = [1 + (height - 1) * (phase if rising else 1 - phase) ** 3 for phase in phases]
    return [a * b for a, b in zip(teeth, descent(steps, seed, 0.07, start=1.5), strict=True)]
