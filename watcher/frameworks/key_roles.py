"""Works out which logged key holds which figure, by the tables in `dialects`."""

from collections.abc import Collection, Iterable
from functools import lru_cache

from msgspec import Struct

from watcher.frameworks import dialects
from watcher.frameworks.dialects import plain
from watcher.model.rows import RlKeys

Keys = tuple[tuple[str, str], ...]  # the `keys` setting: watcher's name, and the logged one

_REMEMBERED = 32  # sets of keys, which most runs share with one another


class KeyRoles(Struct, gc=False, kw_only=True):
    """Where rows with one set of keys keep each figure."""

    steps: tuple[str, ...]
    last_steps: tuple[str, ...]
    wall_clock: str | None
    measures: bool  # there is more than the progress
    loss: str | None
    losses: tuple[str, ...]  # of every kind
    grad_norm: str | None
    epoch: str | None
    learning_rate: str | None
    rl: RlKeys | None
    evals: tuple[str, ...]
    eval_times: tuple[str, ...]
    clocks: tuple[str, ...]
    tokens: str | None
    work: tuple[str, ...]
    rate: str | None
    used: tuple[str, ...]
    capacity: str | None
    basic: bool = False  # nothing to pick up but the loss, gradient norm, epoch and learning rate


@lru_cache(maxsize=_REMEMBERED)
def by_plain_name(shape: tuple[str, ...]) -> dict[str, str]:
    """Return the keys by their plain names. Of two with one name, the shorter counts."""
    return {plain(name): name for name in sorted(shape, key=len, reverse=True)}


@lru_cache(maxsize=_REMEMBERED)
def roles_of(
    shape: tuple[str, ...], loss: str | None, aliases: Keys, *, any_trainer: bool
) -> KeyRoles:
    """Return the roles of one row's keys, given the key of its loss."""
    values = dict.fromkeys(shape)

    def present(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(name for name in names if name in values)

    def like(names: tuple[str, ...]) -> tuple[str, ...]:
        if not any_trainer:
            return present(names[:1])
        found = present(name for name, _ in aliases if name in names)
        return found + tuple(logged[name] for name in names if name in logged)

    logged = by_plain_name(shape)
    evals = dialects.EVALS if any_trainer else dialects.TRAINER_EVALS
    renamed = {loss, *(source for name, source in aliases if evals.search(name))}
    of_eval = [name for name in values if evals.search(name) and name not in renamed]
    # A summary's runtime includes loading the best model.
    timed = bool(loss) or "train_loss" not in values or "learning_rate" in values
    rates = tuple(logged[name] for name in dialects.LEARNING_RATES if name in logged)
    sizes = [_first(like(names)) for names in (dialects.BATCH_SIZES, dialects.LENGTHS)]
    plan = KeyRoles(
        steps=like(dialects.STEPS),
        last_steps=like(dialects.LAST_STEPS),
        wall_clock=_first(like(dialects.WALL_CLOCKS)),
        measures=bool(loss) or not dialects.PROGRESS.issuperset(logged),
        loss=loss,
        losses=tuple(name for name in values if name.endswith("loss")),
        grad_norm=_first(like(dialects.GRAD_NORMS)),
        epoch=_first(like(dialects.EPOCHS)),
        learning_rate=_first(rates or filter(dialects.NAMED_LEARNING_RATES.search, values)),
        rl=_rl_keys(values),
        evals=tuple(name for name in of_eval if not dialects.NOT_QUALITY.search(name)),
        eval_times=tuple(filter(dialects.EVAL_TIMES.search, values)),
        clocks=present(dialects.CLOCKS) if timed else (),
        tokens=_first(present(dialects.TOKENS)) if timed else None,
        work=tuple(filter(None, sizes)),
        rate=_first(present(dialects.RATES)) if timed and not of_eval else None,
        used=_without_cache(present(dialects.MEMORY_USED)),
        capacity=_first(present(dialects.MEMORY_CAPACITY)),
    )
    more = (plan.evals, plan.eval_times, plan.clocks, plan.tokens, plan.rate, plan.used)
    plan.basic = not (any(more) or plan.rl or plan.work)
    return plan


def _rl_keys(values: Collection[str]) -> RlKeys | None:
    found = {
        figure: _first(name for name in names if name in values)
        for figure, names in dialects.RL_FIGURES.items()
    }
    if not (found["reward"] or found["margin"]):
        return None
    parts = tuple(filter(dialects.REWARD_PARTS.fullmatch, values))
    return RlKeys(**found, parts=parts, kl_is_sum=found["kl"] in dialects.SUMMED_KLS)


def _first(names: Iterable[str]) -> str | None:
    return next(iter(names), None)


def _without_cache(used: tuple[str, ...]) -> tuple[str, ...]:
    """Leave out reserved memory, which counts torch's cache, unless nothing better is logged."""
    return tuple(name for name in used if "reserved" not in name) or used
