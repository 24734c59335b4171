"""Rows in, incidents out, through the real engine."""

import random

import msgspec

from watcher.history.history import History
from watcher.model.rows import Row
from watcher.rules.base import Context


def noisy(level, count, noise=0.02, seed=0):
    """A flat stretch of values with relative noise."""
    rng = random.Random(seed)
    return [level * (1 + rng.gauss(0, noise)) for _ in range(count)]


def loss_rows(losses, every=10, grad_norm=1.0):
    return [
        Row(n * every, {"loss": loss}, loss=loss, grad_norm=grad_norm)
        for n, loss in enumerate(losses, 1)
    ]


def eval_rows(every=100, **metrics):
    named = [dict(zip(metrics, row, strict=True)) for row in zip(*metrics.values(), strict=True)]
    return [Row(n * every, values, evals=values) for n, values in enumerate(named, 1)]


def judge(*batches, **context):
    """The history after these batches, stored and loaded again between them."""
    history = History()
    for rows in batches:
        history.feed(rows, Context(**context))
        history = msgspec.msgpack.decode(msgspec.msgpack.encode(history), type=History)
    return history


def incidents(*batches, **context):
    """Each incident as (rule, severity, step, end step)."""
    history = judge(*batches, **context)
    assert not history.failures
    return [
        (each.fault.rule, each.fault.severity.value, each.step, each.end_step)
        for each in history.row_incidents.incidents
    ]
