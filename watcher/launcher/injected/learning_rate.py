"""Lowers the rate of a schedule that is already built, or has been restored by a resume."""

from __future__ import annotations

from typing import Any

# A scheduler saves its attributes, so this travels in the same checkpoints as the lowered rates.
_APPLIED = "watcher_lr_scale"
_GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr")
# Of torch's and DeepSpeed's schedulers.
_SCHEDULER_RATES = ("base_lrs", "_last_lr", "max_lrs", "min_lrs", "org_lrs", "eta_min")


def lower_to(scale: float, optimizer: Any, scheduler: Any) -> float:
    """Makes the rate at most `scale` times the script's own. Returns the scale now in force."""
    scheduler = getattr(scheduler, "scheduler", scheduler)  # accelerate wraps it
    inner = getattr(optimizer, "optimizer", optimizer)
    # With auto_find_batch_size, each try builds a new schedule on the rates of the last.
    is_new = getattr(scheduler, "last_epoch", 1) <= 0
    applied = float(getattr(inner if is_new else scheduler, _APPLIED, 1.0))
    if min(scale, applied) < 1:
        for each in (scheduler, inner):
            setattr(each, _APPLIED, min(scale, applied))
    if scale >= applied:
        return applied
    _multiply_schedule(scheduler, scale / applied)
    # GaLore and its like have an optimizer for each layer, behind a dummy.
    for each in getattr(inner, "optimizer_dict", {None: optimizer}).values():
        for group in each.param_groups:
            for key in _GROUP_RATES:
                if group.get(key) is not None:
                    group[key] = group[key] * scale / applied
    return scale


def _multiply_schedule(scheduler: Any, factor: float) -> None:
    for name in _SCHEDULER_RATES:
        rates = vars(scheduler).get(name)
        if isinstance(rates, list):
            setattr(scheduler, name, [rate and rate * factor for rate in rates])
        elif rates:
            setattr(scheduler, name, rates * factor)
    for part in getattr(scheduler, "_schedulers", ()):
        _multiply_schedule(part, factor)
