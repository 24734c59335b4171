"""Translates each framework's keys into the one vocabulary of `Row`.

A new framework is an entry in one of the tables below. In each table the first match wins.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec import Struct

from watcher.model.rows import GIB, Memory, Row
from watcher.sources.errors import BadFile
from watcher.sources.steps import Cadence, Trail, guess_step, is_summary
from watcher.sources.values import SMALL, numbers_of, whole

MAX_KEYS = 10_000
_MAX_PLANS = 1024

STEPS = ("step", "global_step", "current_steps")
LAST_STEPS = ("max_steps", "total_steps")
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


class _Plan(Struct, gc=False):
    """Where rows with one set of keys keep each figure."""

    plain: bool  # nothing but a loss, a gradient norm and an epoch to pick up
    evals: tuple[str, ...]
    eval_times: tuple[str, ...]
    clocks: tuple[str, ...]
    tokens: str | None
    rate: str | None
    used: tuple[str, ...]
    capacity: str | None


class Translator:
    """Translates one history in order. `trail` carries over from one read to the next."""

    def __init__(self, trail: Trail, cadence: Cadence | None = None) -> None:
        self.trail = trail
        self._cadence = cadence or Cadence()
        self._plans: dict[tuple[str, ...], _Plan] = {}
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
                    append(Row(step, entry, get("loss"), get("grad_norm"), get("epoch")))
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
        shape = tuple(values)
        plan = self._plans.get(shape)
        if plan is None or nested:
            self._keys.update(shape, nested)
            if len(self._keys) > MAX_KEYS:
                raise BadFile(f"more than the limit of {MAX_KEYS:,} different keys")
        if plan is None:
            if len(self._plans) == _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[shape] = _plan(values)
        row = self._row(step, values, plan)
        values.update(nested)
        return row

    def _row(self, step: int, values: dict[str, float], plan: _Plan) -> Row:
        row = Row(step, values, values.get("loss"), values.get("grad_norm"), values.get("epoch"))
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


def _plan(values: Mapping[str, float]) -> _Plan:
    def present(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(name for name in names if name in values)

    of_eval = [name for name in values if name.startswith("eval_")]
    timed = not is_summary(values)  # its runtime includes loading the best model
    figures = (
        tuple(name for name in of_eval if not _NOT_QUALITY.search(name)),
        tuple(name for name in of_eval if name.endswith("_runtime")),
        present(CLOCKS) if timed else (),
        next(iter(present(TOKENS)), None) if timed else None,
        next(iter(present(RATES)), None) if timed and not of_eval else None,
        present(MEMORY_USED),
        next(iter(present(MEMORY_CAPACITY)), None),
    )
    return _Plan(not any(figures), *figures)


def _positive(value: float) -> float | None:
    return value if 0 < value < math.inf else None
