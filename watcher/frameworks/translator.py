"""Turns logged entries into rows, by the tables in `dialects`."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, groupby, islice, repeat
from typing import Any

from watcher.files.errors import BadFile
from watcher.frameworks import dialects
from watcher.frameworks.dialects import plain
from watcher.frameworks.entries import are_modest_numbers, numbers_of, step_of
from watcher.frameworks.key_roles import KeyRoles, Keys, by_plain_name, roles_of
from watcher.frameworks.steps import Cadence, Trail, guess_step
from watcher.model.rows import GIB, Memory, Row

MAX_KEYS = 10_000
_MAX_PLANS = 1024
_FEW_ENTRIES, _MANY_ENTRIES = 3, 256  # that are worth checking as one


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
        self._aliases = tuple(each for each in keys if each[0] not in ("loss", each[1]))
        self._plans: dict[tuple[str, ...], KeyRoles] = {}
        self._keys: set[str] = set()

    def rows(self, entries: Iterable[Any]) -> list[Row]:
        """Return the rows of a Trainer's `log_history`."""
        rows: list[Row] = []
        followed = 0
        for alike in _alike(entries):
            if plain_rows := self._rows_as_logged(alike):
                rows += plain_rows
                continue
            for entry in alike:
                values, nested = numbers_of(entry)
                if not values:
                    continue
                step = step_of(values)
                if step is None:
                    self.trail.follow(rows[followed:])
                    followed = len(rows)
                    step = guess_step(values, self.trail, self._cadence)
                rows.append(self.row(step, values, nested))
        self.trail.follow(rows[followed:])
        return rows

    def _rows_as_logged(self, alike: list[dict[str, Any]]) -> list[Row]:
        """Return the rows of entries with the same keys, if all can stay as they are."""
        first = alike[0]
        if len(alike) < _FEW_ENTRIES or self._aliases or "step" not in first:
            return []
        steps = [entry["step"] for entry in alike]
        figures = list(chain.from_iterable(map(dict.values, alike)))
        if not (are_modest_numbers(figures) and {*map(type, steps)} == {int} and min(steps) >= 0):
            return []
        if not "".join(first).isprintable():
            return []
        plan, names = self.plan(first), list(first)
        if not plan.basic:
            return list(map(self.planned_row, steps, alike, repeat(plan)))
        columns = (
            figures[names.index(name) :: len(names)] if name else repeat(None)
            for name in (plan.loss, plan.grad_norm, plan.epoch, plan.learning_rate)
        )
        return list(map(Row, steps, alike, *columns))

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
            loss = self._loss_key(values, by_plain_name(shape))
            plan = roles_of(shape, loss, self._aliases, any_trainer=self.any_trainer)
            self._plans[shape] = plan
        return plan

    def planned_row(self, step: int, values: dict[str, float], plan: KeyRoles) -> Row:
        row = Row(
            step,
            values,
            values[plan.loss] if plan.loss else None,
            values[plan.grad_norm] if plan.grad_norm else None,
            values[plan.epoch] if plan.epoch else None,
            values[plan.learning_rate] if plan.learning_rate else None,
        )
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


def _alike(entries: Iterable[Any]) -> Iterator[list[dict[str, Any]]]:
    """Yield the entries in order, in lists whose entries have the same keys."""
    for _, group in groupby([each for each in entries if type(each) is dict], tuple):
        while alike := list(islice(group, _MANY_ENTRIES)):
            yield alike


def _only_loss(values: Mapping[str, float]) -> str | None:
    """Return the one name that may be a training loss, or the first of its parts under `train/`."""
    names = sorted(name for name in values if dialects.LIKE_A_LOSS.fullmatch(plain(name)))
    are_parts = all(name.startswith("train/") for name in names)
    return names[0] if names and (are_parts or len(names) == 1) else None


def _positive(value: float) -> float | None:
    return value if 0 < value < math.inf else None
