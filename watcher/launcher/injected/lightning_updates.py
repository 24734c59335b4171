"""Drops the updates of a Lightning Trainer whose gradients are not finite."""

from __future__ import annotations

from typing import Any

import torch

from .attempt import Attempt
from .updates import Statistics, report_drop


def can_guard(trainer: Any) -> bool:
    """With fp16, the scaler already drops such updates, and has to see them."""
    plugin = trainer.precision_plugin
    return hasattr(plugin, "_after_closure") and getattr(plugin, "scaler", None) is None


class Guard:
    """Takes the gradients away just before the optimizer's step, which then changes nothing.

    The ranks have averaged their gradients by then, so all of them decide alike.
    """

    def __init__(self, trainer: Any, attempt: Attempt, budget: int) -> None:
        self.batches: list[Any] = []  # of the present step
        self.is_checking = True
        self._trainer, self._attempt, self._budget = trainer, attempt, budget
        self._statistics = Statistics(trainer.lightning_module)
        self._clip = trainer.precision_plugin._after_closure
        trainer.precision_plugin._after_closure = self._after_closure

    def remove(self) -> None:
        del self._trainer.precision_plugin._after_closure

    def _after_closure(self, model: Any, optimizer: Any) -> None:
        self._clip(model, optimizer)
        weights = [each for group in optimizer.param_groups for each in group["params"]]
        gradients = [each.grad for each in weights if each.grad is not None]
        stands = not self.is_checking or _are_finite(gradients)
        if not stands:
            stands, step = not self._budget, self._trainer.global_step + 1
            self._budget, self.is_checking = self._budget - 1, not stands
            report_drop(self._trainer, self._attempt, step, self.batches, over_budget=stands)
        if not stands:
            optimizer.zero_grad(set_to_none=True)
        self._statistics.settle(stands=stands)
        self.batches = []


def _are_finite(gradients: list[Any]) -> bool:
    dense = [each._values() if each.is_sparse else each for each in gradients]
    norms = [each.to(dense[0].device) for each in torch._foreach_norm(dense)] if dense else []
    return not norms or bool(torch.stack(norms).isfinite().all())
