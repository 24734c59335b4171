"""Translates each framework's keys into the one vocabulary of `Row`.

A new framework is an entry in one of the tables below. In each table the first match wins.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec import Struct

from watcher.model.rows import GIB, Memory, RlKeys, Row
from watcher.sources.errors import BadFile
from watcher.sources.rl_keys import rl_keys
from watcher.sources.steps import Cadence, Trail, guess_step
from watcher.sources.values import SMALL, numbers_of, whole

MAX_KEYS = 10_000
_MAX_PLANS = 1024

STEPS = ("step", "global_step", "current_steps")
LAST_STEPS = ("max_steps", "total_steps")
# The training loss. A history keeps to the earliest of these that it has shown.
LOSSES = ("loss", "train/loss", "train_loss")
# Beside one of these, `train_loss` is the average that Trainer logs when it is done.
SUMMARY_KEYS = ("train_runtime", "train_samples_per_second", "total_flos")
GRAD_NORMS = ("grad_norm", "train/grad_norm")
LEARNING_RATES = ("learning_rate", "lr", "actor/lr", "ppo/learning_rate", "learning-rate")
EPOCHS = ("epoch", "train/epoch")
EVALS = re.compile(r"^(eval|val|valid|validation)[_/]")
_TRAINERS_EVALS = re.compile(r"^eval_")
# Seconds since the launch, from the logged figure and the step.
CLOCKS: dict[str, Callable[[float, int], float]] = {
    "train_runtime": lambda seconds, step: seconds,  # transformers
    "elapsed_time": lambda seconds, step: seconds,  # LLaMA-Factory, ms-swift
    "train_speed(iter/s)": lambda average, step: step / average if average else math.nan,
    "train_speed(s/it)": lambda average, step: step * average,
}
TOKENS = (
    "num_input_tokens_seen",  # transformers
    "total_tokens",  # LLaMA-Factory
    "tokens/total",  # axolotl
    "num_tokens",  # trl
)
# Speeds over one row's window. Averages since the launch hide a slowdown and do not belong here.
RATES: dict[str, Callable[[float], float]] = {
    "tokens/train_per_sec_per_gpu": lambda rate: rate,  # axolotl
    "tokens_per_second_per_gpu": lambda rate: rate,
    "step_time": lambda seconds: 1 / seconds,  # trl
}
# In GiB, whatever the name says. The largest in a row is the closest to the ceiling.
MEMORY_USED = (
    "memory(GiB)",  # ms-swift
    "vram_allocated",  # LLaMA-Factory
    "vram_reserved",
    "memory/max_mem_active(gib)",  # axolotl 0.12
    "memory/max_mem_allocated(gib)",
    "memory/device_mem_reserved(gib)",
    "memory/max_active (GiB)",  # axolotl from 0.13
    "memory/max_allocated (GiB)",
    "memory/device_reserved (GiB)",
    "memory_allocated (GB)",  # optimum-habana
    "max_memory_allocated (GB)",
)
MEMORY_CAPACITY = ("total_memory_available (GB)",)
_NOT_QUALITY = re.compile(
    r"(runtime|_time|_per_second|_per_sec_per_gpu|num_tokens|tokens_seen)$"
    r"|^eval_(samples|steps)$|_mem_(cpu|gpu)_|memory[/_].*\(gi?b\)$|memory\(gib\)$",
    re.IGNORECASE,
)
_NUMBER_TYPES = frozenset({int, float})


class Plan(Struct, gc=False):
    """Where rows with one set of keys keep each figure."""

    plain: bool  # nothing to pick up but `loss`, `grad_norm`, `epoch` and `learning_rate`
    loss: str | None
    grad_norm: str | None
    epoch: str | None
    learning_rate: str | None
    rl: RlKeys | None
    evals: tuple[str, ...]
    eval_times: tuple[str, ...]
    clocks: tuple[str, ...]
    tokens: str | None
    rate: str | None
    used: tuple[str, ...]
    capacity: str | None


class Translator:
    """Translates one history in order. `trail` carries over from one read to the next."""

    def __init__(
        self, trail: Trail, cadence: Cadence | None = None, *, any_trainer: bool = False
    ) -> None:
        """Without `any_trainer` the rows are Trainer's, whose own names are the vocabulary."""
        self.trail = trail
        self._any_trainer = any_trainer
        self._cadence = cadence or Cadence()
        self._plans: dict[tuple[str, ...], Plan] = {}
        self._keys: set[str] = set()

    def rows(self, entries: Iterable[Any]) -> list[Row]:
        rows: list[Row] = []
        followed = 0
        plans, append, all_numbers = self._plans, rows.append, _NUMBER_TYPES.issuperset
        for entry in entries:
            if type(entry) is not dict:
                continue
            # Nearly every row holds only modest numbers, and can serve as its own `values`.
            step, figures = entry.get("step"), entry.values()
            plan = plans.get(tuple(entry))
            try:
                clean = all_numbers(map(type, figures)) and math.hypot(*figures) < SMALL
            except OverflowError:
                clean = False
            if clean and plan is not None and type(step) is int and step >= 0:
                if plan.plain:
                    get = entry.get
                    row = Row(step, entry, get("loss"), get("grad_norm"), get("epoch"))
                    row.learning_rate, row.rl = get("learning_rate"), plan.rl
                    append(row)
                else:
                    append(self._row(step, entry, plan))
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
        plan = self.plan(values)
        if nested:
            self._count(nested)
        row = self._row(step, values, plan)
        values.update(nested)
        return row

    def plan(self, values: Mapping[str, float]) -> Plan:
        shape = tuple(values)
        plan = self._plans.get(shape)
        if plan is None:
            self._count(shape)
            loss = self._loss_key(values)
            if len(self._plans) == _MAX_PLANS:
                self._plans.clear()
            evals = EVALS if self._any_trainer else _TRAINERS_EVALS
            plan = self._plans[shape] = _plan(values, loss, evals)
        return plan

    def _count(self, keys: Iterable[str]) -> None:
        self._keys.update(keys)
        if len(self._keys) > MAX_KEYS:
            raise BadFile(f"more than the limit of {MAX_KEYS:,} different keys")

    def _loss_key(self, values: Mapping[str, float]) -> str | None:
        if not self._any_trainer:
            return "loss" if "loss" in values else None
        for name in LOSSES:
            if name in values and not (name == "train_loss" and _any_of(SUMMARY_KEYS, values)):
                if name != self.trail.loss_key:
                    self.trail.loss_key = name
                    self._plans.clear()
                return name
            if name == self.trail.loss_key:
                break
        return None

    def _row(self, step: int, values: dict[str, float], plan: Plan) -> Row:
        row = Row(
            step,
            values,
            values[plan.loss] if plan.loss else None,
            values[plan.grad_norm] if plan.grad_norm else None,
            values[plan.epoch] if plan.epoch else None,
        )
        row.rl = plan.rl
        if plan.learning_rate:
            row.learning_rate = values[plan.learning_rate]
        if plan.evals:
            row.evals = {name: values[name] for name in plan.evals}
        if plan.eval_times:
            row.eval_seconds = _positive(sum(values[name] for name in plan.eval_times))
        if plan.clocks:
            row.seconds = self._seconds(row, plan.clocks)
        if plan.tokens:
            row.tokens = _positive(values[plan.tokens])  # 0 when counting is off
        if plan.rate and (figure := _positive(values[plan.rate])):
            row.rate = _positive(RATES[plan.rate](figure))
        if plan.used and (used := _positive(max([values[name] for name in plan.used]) * GIB)):
            capacity = _positive(values[plan.capacity] * GIB) if plan.capacity else None
            row.memory = (Memory("GPU memory", used, capacity),)
        return row

    def _seconds(self, row: Row, clocks: tuple[str, ...]) -> float | None:
        # Two clocks start at different moments, so only a training row may change the clock.
        clock = self.trail.clock
        if clock not in clocks:
            if clock and row.loss is None:
                return None
            clock = self.trail.clock = clocks[0]
        seconds = CLOCKS[clock](row.values[clock], row.step)
        return seconds if 0 <= seconds < math.inf else None


def step_of(values: Mapping[str, float], names: Iterable[str] = STEPS) -> int | None:
    for name in names:
        if name in values and (step := whole(values[name])) is not None:
            return step
    return None


def _any_of(names: Iterable[str], values: Mapping[str, float]) -> str | None:
    return next((name for name in names if name in values), None)


def _plan(values: Mapping[str, float], loss: str | None, evals: re.Pattern[str]) -> Plan:
    def present(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(name for name in names if name in values)

    of_eval = [name for name in values if evals.search(name)]
    # A summary's runtime includes loading the best model.
    timed = bool(loss) or "train_loss" not in values or "learning_rate" in values
    grad_norm, epoch = _any_of(GRAD_NORMS, values), _any_of(EPOCHS, values)
    figures = (
        tuple(name for name in of_eval if not _NOT_QUALITY.search(name)),
        tuple(name for name in of_eval if name.endswith(("_runtime", "/runtime"))),
        present(CLOCKS) if timed else (),
        _any_of(TOKENS, values) if timed else None,
        _any_of(RATES, values) if timed and not of_eval else None,
        present(MEMORY_USED),
        _any_of(MEMORY_CAPACITY, values),
    )
    plain = not any(figures) and {loss, grad_norm, epoch} <= {None, "loss", "grad_norm", "epoch"}
    learning_rate = _any_of(LEARNING_RATES, values)
    plain = plain and learning_rate in (None, "learning_rate")
    return Plan(plain, loss, grad_norm, epoch, learning_rate, rl_keys(values), *figures)


def _positive(value: float) -> float | None:
    return value if 0 < value < math.inf else None
