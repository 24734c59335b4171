"""Scales the rate of a schedule that is already built, or has been restored by a resume."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

# The scale is noted under this name in the scheduler and in the optimizer's groups, so that it
# travels in the same checkpoints as the scaled rates.
_APPLIED = "watcher_lr_scale"
_GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr")
_SCHEDULER_RATES = (
    *("base_lrs", "_last_lr", "max_lrs", "min_lrs", "eta_min"),  # torch's
    *("delta_lrs", "org_lrs", "min_lr", "lr_range_test_min_lr"),  # DeepSpeed's
)


class Rate:
    """The learning rate of one training. `scale` is its share of the rate that the script set."""

    def __init__(self, optimizer: Any, scheduler: Any) -> None:
        self._scheduler = getattr(scheduler, "scheduler", scheduler)  # accelerate wraps it
        inner = getattr(optimizer, "optimizer", optimizer)
        self._parts = _layer_schedules(inner) or [(optimizer, self._scheduler)]
        noted = self._parts[0][0].param_groups[0].get(_APPLIED, 1.0)
        self.scale = float(getattr(self._scheduler, _APPLIED, noted))
        self._own_next_rate: float | None = None
        self._next_position: int | None = None

    def current(self) -> float | None:
        """Returns the largest rate that the next step will use."""
        groups = [group for optimizer, _ in self._parts for group in optimizer.param_groups]
        return max(
            (float(each["lr"]) for each in groups if each.get("lr") is not None), default=None
        )

    def catch_up(self, step: int, last_logged: float | None) -> None:
        """Moves on to `step` a schedule that the checkpoint did not hold."""
        for optimizer, scheduler in self._parts:
            if getattr(scheduler, "last_epoch", None) != 0:
                continue
            if _follows_steps(scheduler):
                with _quietly():
                    for _ in range(step):
                        scheduler.step()
            elif last_logged:
                share = last_logged / optimizer.param_groups[0]["lr"]
                for group in optimizer.param_groups:
                    group["lr"] *= share

    def set_scale(self, scale: float | None) -> None:
        """Makes the rate `scale` times the script's own. `None` keeps the checkpoint's scale."""
        scale, applied = self.scale if scale is None else scale, self.scale
        if self._parts[0][1] is not self._scheduler:  # no checkpoint holds the layers' rates
            applied = self._parts[0][0].param_groups[0].get(_APPLIED, 1.0)
        elif applied != 1 and hasattr(self._scheduler, "last_batch_iteration"):
            self._scheduler.step(self._scheduler.last_batch_iteration)  # DeepSpeed builds it anew
            applied = 1.0
            self._note(applied)
        if scale == applied:
            return
        if next_rate := self._next_rate():
            self._own_next_rate = next_rate / applied
        for optimizer, scheduler in self._parts:
            _multiply_schedule(scheduler, scale / applied)
            for group in optimizer.param_groups:
                for key in _GROUP_RATES:
                    if group.get(key) is not None:
                        group[key] = group[key] * scale / applied
        self._note(scale)

    def check_after_first_step(self) -> float:
        """Returns the scale that is really in force: a schedule may compute rates its own way."""
        rate, own = self.current(), self._own_next_rate
        if own and rate is not None and self._schedule_position() == self._next_position:
            measured = rate / own
            if abs(measured / self.scale - 1) > 0.01:
                self._note(float(f"{measured:.3g}"))
        return self.scale

    def _note(self, scale: float) -> None:
        self.scale = scale
        if self._scheduler is not None:
            setattr(self._scheduler, _APPLIED, scale)
        for optimizer, _ in self._parts:
            for group in optimizer.param_groups:
                group[_APPLIED] = scale

    def _next_rate(self) -> float | None:
        """Returns the rate after one more step, and leaves the schedule as it was."""
        states: list[Any] = [
            state
            for optimizer, scheduler in self._parts
            for state in (*optimizer.param_groups, *map(vars, _with_parts(scheduler)))
        ]
        if any(hasattr(state.get("lr"), "fill_") for state in states):  # a tensor changes in place
            return None
        saved = [dict(state) for state in states]
        try:
            with _quietly():
                for _, scheduler in self._parts:
                    if _follows_steps(scheduler):
                        scheduler.step()
            self._next_position = self._schedule_position()
            return self.current()
        finally:
            for state, before in zip(states, saved):  # noqa: B905 - Python 3.9
                state.clear()
                state.update(before)

    def _schedule_position(self) -> int | None:
        """Returns how far the schedule has come. An fp16 overflow leaves it where it was."""
        scheduler = self._parts[0][1]
        return getattr(scheduler, "last_epoch", getattr(scheduler, "last_batch_iteration", None))


def _layer_schedules(optimizer: Any) -> list[tuple[Any, Any]]:
    """GaLore and its like have an optimizer for each layer, and keep its schedule in a hook."""
    layers = getattr(optimizer, "optimizer_dict", None) or {}
    for weight in layers:
        for hook in (getattr(weight, "_post_accumulate_grad_hooks", None) or {}).values():
            with suppress(TypeError, KeyError):
                schedules = inspect.getclosurevars(hook).nonlocals["scheduler_dict"]
                return [(layers[each], schedules[each]) for each in layers]
    return [(each, None) for each in layers.values()]


def _follows_steps(scheduler: Any) -> bool:
    """Returns false for a schedule that follows a metric."""
    return scheduler is not None and "metrics" not in inspect.signature(scheduler.step).parameters


def _with_parts(scheduler: Any) -> Iterator[Any]:
    if scheduler is not None:
        yield scheduler
    for part in getattr(scheduler, "_schedulers", ()):
        yield from _with_parts(part)


def _multiply_schedule(scheduler: Any, factor: float) -> None:
    for part in _with_parts(scheduler):
        for name in _SCHEDULER_RATES:
            rates = vars(part).get(name)
            if isinstance(rates, list):
                setattr(part, name, [rate and rate * factor for rate in rates])
            elif rates:
                setattr(part, name, rates * factor)


@contextmanager
def _quietly() -> Iterator[None]:
    """Torch warns when a schedule steps before its optimizer."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
