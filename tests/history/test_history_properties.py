"""What must hold for every row rule, on histories with every kind of trouble in them."""

import random
from functools import cache
from itertools import pairwise
from math import exp, inf, nan

import msgspec
import pytest

from tests.support.generated_runs import grpo, rows_of, supervised
from tests.support.scenario import judge
from watcher.model.rows import GIB, Memory, Row
from watcher.settings import CustomRule

SEEDS = range(40)
CONTEXT = {
    "max_steps": 100_000,
    "custom_rules": (CustomRule(name="steep", when="grad_norm > 5", for_rows=2),),
}
SHAPES = ["calm"] * 3 + ["spike", "jump", "climb", "drop", "zero", "nan", "overflow"]
SHAPES += ["slow", "full", "aux"]
RL_SHAPES = [
    *[{"success": chance} for chance in (0, 0.6, 0.6, 0.8, 1)],
    *[{"success": 0.6, "kl": kl} for kl in (nan, 500.0)],
    {"success": 0.6, "completions/clipped_ratio": 1.0},
    {"success": 0.6, "variety": 0.001, "entropy": 0.001},
    *[{"success": 0.6, "rewards/a": part, "rewards/b": 0.3} for part in (0.0, 0.3)],
]
IDLE_SHAPES = [
    *[{"loss": loss, "noise": noise} for loss in (10.8, 0.69) for noise in (0, 0.005)],
    *[{"loss": 10.8, name: 0.0} for name in ("learning_rate", "grad_norm")],
    {"loss": 0.69, "evals": {"eval_loss": 0.6931234, "eval_accuracy": 0.5}},
    {"loss": 10.8, "evals": {"eval_wer": 1.0}},
]
AWKWARD = [0.0, -0.0, -1.0, 5e-324, 1e308, -1e308, nan, inf, -inf, 1.0, 1e-4]


def history_of(seed):
    """A run made of stretches, each healthy or broken in its own way."""
    rng = random.Random(seed)
    every, sigma = rng.choice([1, 10, 500]), rng.choice([0.0, 0.02, 0.3])
    has_gradient, eval_every = rng.random() < 0.8, rng.choice([7, 40])
    rows, step, seconds, level, eval_loss = [], 0, 0.0, 2.0, 2.0
    for stretch in range(10):
        shape = rng.choice(SHAPES) if stretch else "calm"
        level *= 0.6 if shape == "drop" else 1
        for n in range(rng.choice([2, 10, 40, 120])):
            step += every
            seconds += every * (40 if shape == "slow" else 10)
            lift = {"spike": 5 if n < 2 else 1, "jump": 3, "climb": 1.03**n, "zero": 0, "nan": nan}
            loss = level * lift.get(shape, 1) * exp(rng.gauss(0, sigma))
            gradient = nan if shape in ("zero", "nan", "overflow") else loss
            values = {"loss": loss, "aux_loss": nan if shape == "aux" else 0.1}
            values |= {"grad_norm": gradient} if has_gradient else {}
            memory = Memory("GPU memory", (79 if shape == "full" else 40) * GIB, 80 * GIB)
            epoch = step / every / 50
            row = Row(step, values, loss, values.get("grad_norm"), epoch, seconds=seconds)
            row.memory = (memory,)
            rows.append(row)
            if step // every % eval_every == 0:
                eval_loss *= rng.choice([0.7, 0.95, 1.0, 1.4])
                evals = {"eval_loss": nan if shape == "nan" else eval_loss, "eval_f1": rng.random()}
                rows.append(Row(step, evals, evals=evals, eval_seconds=1.0))
    return rows


def rl_history(seed):
    """A GRPO run made of stretches, likewise."""
    rng = random.Random(seed)
    every, log = rng.choice([1, 3, 50]), []
    for _ in range(6):
        stretch = grpo(**rng.choice(RL_SHAPES), rows=rng.choice([2, 15, 60]), seed=rng.random())
        log += stretch + [{"eval_reward": rng.random()}] * rng.randint(0, 1)
    return rows_of([row | {"step": n * every} for n, row in enumerate(log, 1)])


def idle_history(seed):
    """A run that does not learn, in one way after another, and may then take off."""
    rng = random.Random(seed)
    every, log = rng.choice([1, 10, 500]), []
    for _ in range(4):
        log += supervised(**rng.choice(IDLE_SHAPES), rows=rng.choice([10, 60]), seed=rng.random())
    return rows_of([row | {"step": n * every} for n, row in enumerate(log, 1)])


def awkward_rl_history(seed):
    rng = random.Random(seed)
    pool, [row] = rng.sample(AWKWARD, rng.randint(2, 5)), grpo(0.5, rows=1)
    names = [*row, "rewards/a", "rewards/b", "rewards/margins"]
    log = [{name: rng.choice(pool) for name in names if rng.random() < 0.9} for _ in range(200)]
    return rows_of([row | {"step": step} for step, row in enumerate(log)])


def awkward_history(seed):
    rng = random.Random(seed)
    pool = rng.sample(AWKWARD, rng.randint(2, 5))
    rows = []
    for step in range(200):
        loss, gradient, epoch, score = (rng.choice(pool) for _ in range(4))
        evals = {"eval_loss": score, "eval_accuracy": gradient} if step % 3 == 0 else None
        values = {"loss": loss, "grad_norm": gradient, **(evals or {})}
        rows.append(Row(step, values, loss, gradient, epoch, evals=evals))
    return rows


HISTORIES = [cache(make) for make in (history_of, rl_history, idle_history)]


def told(*batches):
    """As text, so that NaN equals NaN."""
    history = judge(*batches, **CONTEXT)
    assert not history.failures
    return [
        repr((each.fault, each.step, each.end_step)) for each in history.row_incidents.incidents
    ]


def openings(rows):
    return [(each.key, each.step) for each in judge(rows, **CONTEXT).row_incidents.incidents]


@pytest.mark.parametrize("make", [*HISTORIES, awkward_history, awkward_rl_history])
@pytest.mark.parametrize("seed", SEEDS)
def test_any_chunks_with_a_restart_between_them_give_the_same_incidents(seed, make):
    rows, rng = make(seed), random.Random(seed)
    cuts = sorted(rng.choices(range(len(rows)), k=rng.choice([1, 5, 50])))
    assert told(*(rows[a:b] for a, b in pairwise([0, *cuts, len(rows)]))) == told(rows)


@pytest.mark.parametrize("seed", SEEDS[:4])
@pytest.mark.parametrize("make", HISTORIES)
def test_a_restart_after_every_row(seed, make):
    rows = make(seed)
    assert told(*([row] for row in rows)) == told(rows)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("make", HISTORIES)
def test_later_rows_never_move_an_opening(seed, make):
    rows = make(seed)
    whole = openings(rows)
    for cut in random.Random(seed).sample(range(1, len(rows)), 4):
        early = openings(rows[:cut])
        assert early == whole[: len(early)]
        assert all(step >= rows[cut].step for _, step in whole[len(early) :])


def test_the_histories_exercise_every_rule():
    books = [judge(make(seed), **CONTEXT).row_incidents for seed in SEEDS for make in HISTORIES]
    assert {each.fault.rule for book in books for each in book.incidents} == {
        "non_finite",
        "loss_spike",
        "loss_divergence",
        "eval_regression",
        "not_learning",
        "rl_collapse",
        "throughput_drop",
        "memory_ceiling",
        "steep",
    }


@pytest.mark.parametrize("make", HISTORIES)
def test_what_the_rules_remember_is_bounded(make):
    rows = [row for seed in SEEDS[:6] for row in make(seed)]

    def size(times):
        longer = [msgspec.structs.replace(row, step=step) for step, row in enumerate(rows * times)]
        return len(msgspec.msgpack.encode(judge(longer, **CONTEXT).rules))

    assert size(8) < min(1.1 * size(4), 20_000)
