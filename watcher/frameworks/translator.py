"""Turns logged entries into rows, by the tables in `dialects`."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from watcher.files.errors import BadFile
from watcher.frameworks import dialects
from watcher.frameworks.dialects import plain
from watcher.frameworks.entries import are_modest_numbers, numbers_of, step_of
from watcher.frameworks.steps import Cadence, Trail, guess_step
from watcher.model.rows import GIB, Memory, RlKeys, Row

MAX_KEYS = 10_000
_MAX_PLANS = 1024

Keys = tuple[tuple[str, str], ...]  # the `keys` setting: watcher's name, and the logged one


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


class Translator:
    """Translates one history in order. `trail` carries over from one read to the next."""

    def __init__(
        self,
        trail: Trail,
        cadence: Cadence | None = None,
        keys: Keys = (),
        *,
        any_trainer: bool = False,
        guesses_loss: bool = False,
    ) -> None:
        """Without `any_trainer` the rows are Trainer's, whose own names are the vocabulary."""
        self.trail = trail
        self.any_trainer = any_trainer
        self._guesses_loss = guesses_loss
        self._cadence = cadence or Cadence()
        self._users_loss = dict(keys).get("loss")
        self._aliases = [(name, logged) for name, logged in keys if name not in ("loss", logged)]
        self._plans: dict[tuple[str, ...], KeyRoles] = {}
        self._keys: set[str] = set()

    def rows(self, entries: Iterable[Any]) -> list[Row]:
        """Return the rows of a Trainer's `log_history`."""
        rows: list[Row] = []
        followed = 0
        plans = {} if self._aliases or self._users_loss else self._plans
        append = rows.append
        for entry in entries:
            if type(entry) is not dict:
                continue
            step, plan = entry.get("step"), plans.get(tuple(entry))
            if plan and type(step) is int and step >= 0 and are_modest_numbers(entry.values()):
                if plan.basic:
                    get = entry.get
                    row = Row(step, entry, get("loss"), get("grad_norm"), get("epoch"))
                    if plan.learning_rate:
                        row.learning_rate = entry[plan.learning_rate]
                    append(row)
                else:
                    append(self.planned_row(step, entry, plan))
                continue
            values, nested = numbers_of(entry)
            if not values:
                continue
            step = step_of(values)
            if step is None:
                self.trail.follow(rows[followed:])
                followed = len(rows)
                step = guess_step(values, self.trail, self._cadence)
            append(self.row(step, values, nested))
        self.trail.follow(rows[followed:])
        return rows

    def row(self, step: int, values: dict[str, float], nested: dict[str, float]) -> Row:
        values["step"] = step
        row = self.planned_row(step, values, self.plan(values))
        if nested:
            self._count(nested)
            values.update(nested)
        return row

    def plan(self, values: dict[str, float]) -> KeyRoles:
        """Return the plan for these figures, and add to them the second names that `keys` gives."""
        for name, logged in self._aliases:
            if logged in values:
                values[name] = values[logged]
        shape = tuple(values)
        plan = self._plans.get(shape)
        if plan is None:
            self._count(shape)
            if len(self._plans) == _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[shape] = self._new_plan(values)
        return plan

    def planned_row(self, step: int, values: dict[str, float], plan: KeyRoles) -> Row:
        row = Row(
            step,
            values,
            values[plan.loss] if plan.loss else None,
            values[plan.grad_norm] if plan.grad_norm else None,
            values[plan.epoch] if plan.epoch else None,
        )
        if plan.learning_rate:
            row.learning_rate = values[plan.learning_rate]
        if plan.basic:
            return row
        row.rl = plan.rl
        if plan.evals:
            row.evals = {name: values[name] for name in plan.evals}
        if plan.eval_times:
            row.eval_seconds = _positive(sum(values[name] for name in plan.eval_times))
        if plan.clocks:
            row.seconds = self._seconds(row, plan.clocks)
        if plan.tokens:
            row.tokens = _positive(values[plan.tokens])  # 0 when counting is off
        if plan.work:
            row.work = _positive(math.prod(map(values.__getitem__, plan.work)))
        if plan.rate and (figure := _positive(values[plan.rate])):
            row.rate = _positive(dialects.RATES[plan.rate](figure))
        if plan.used and (used := _positive(max([values[name] for name in plan.used]) * GIB)):
            capacity = None
            if plan.capacity and (figure := _positive(values[plan.capacity])):
                total = dialects.MEMORY_CAPACITY[plan.capacity](figure, used / GIB)
                capacity = _positive(total * GIB)
            row.memory = (Memory("GPU memory", used, capacity),)
        return row

    def _count(self, keys: Iterable[str]) -> None:
        self._keys.update(keys)
        if len(self._keys) > MAX_KEYS:
            raise BadFile(f"more than the limit of {MAX_KEYS:,} different keys")

    def _new_plan(self, values: Mapping[str, float]) -> KeyRoles:
        def present(names: Iterable[str]) -> tuple[str, ...]:
            return tuple(name for name in names if name in values)

        def like(names: tuple[str, ...]) -> tuple[str, ...]:
            if not self.any_trainer:
                return present(names[:1])
            found = present(name for name, _ in self._aliases if name in names)
            return found + tuple(logged[name] for name in names if name in logged)

        logged = {plain(name): name for name in sorted(values, key=len, reverse=True)}
        loss = self._loss_key(values, logged)
        evals = dialects.EVALS if self.any_trainer else dialects.TRAINER_EVALS
        renamed = {loss, *(source for name, source in self._aliases if evals.search(name))}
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

    def _loss_key(self, values: Mapping[str, float], logged: Mapping[str, str]) -> str | None:
        kept = self.trail.loss_key
        found = self._users_loss if self._users_loss in values else None
        if not found and kept != self._users_loss:
            for name in dialects.LOSSES if self.any_trainer else dialects.TRAINER_LOSSES:
                key = logged.get(name) if self.any_trainer else name
                is_average = key == "train_loss" and any(k in values for k in dialects.SUMMARY_KEYS)
                if key in values and not is_average:
                    found = key
                if found or name == plain(kept):
                    break
        if not found and self._guesses_loss and not self._users_loss:
            found = (kept if kept in values else None) if kept else _only_loss(values)
        if found and found != kept:
            self.trail.loss_key = found
            self._plans.clear()
        return found

    def _seconds(self, row: Row, clocks: tuple[str, ...]) -> float | None:
        # Two clocks start at different moments, so only a training row may change the clock.
        clock = self.trail.clock
        if clock not in clocks:
            if clock and row.loss is None:
                return None
            clock = self.trail.clock = clocks[0]
        seconds = dialects.CLOCKS[clock](row.values[clock], row.step)
        return seconds if 0 <= seconds < math.inf else None


def _only_loss(values: Mapping[str, float]) -> str | None:
    """Return the one name that may be a training loss, or the first of its parts under `train/`."""
    names = sorted(name for name in values if dialects.LIKE_A_LOSS.fullmatch(plain(name)))
    are_parts = all(name.startswith("train/") for name in names)
    return names[0] if names and (are_parts or len(names) == 1) else None


def _rl_keys(values: Mapping[str, float]) -> RlKeys | None:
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


def _positive(value: float) -> float | None:
    return value if 0 < value < math.inf else None


def _without_cache(used: tuple[str, ...]) -> tuple[str, ...]:
    """Leave out reserved memory, which counts torch's cache, unless nothing better is logged."""
    return tuple(name for name in used if "reserved" not in name) or used
