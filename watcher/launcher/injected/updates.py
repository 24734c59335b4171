"""Drops the updates of a Trainer that are not finite, and skips the steps that a plan names."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from .attempt import Attempt
from .examples import write_batches
from .job_process import harmless
from .records import Dropped, Plan

_OWN = object()  # stands for a method that the instance did not override
_MOST_OUT_OF_MEMORY = 10  # steps that one launch skips beyond those of its plan


def can_guard(trainer: Any) -> bool:
    """Returns whether weights change only in `optimizer.step()`, and alike on every rank."""
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    steps_in_backward = hasattr(optimizer, "optimizer_dict") or "lomo" in trainer.args.optim
    return is_replicated(trainer) and not steps_in_backward


def is_replicated(trainer: Any) -> bool:
    """Returns whether each rank holds the whole model, unlike under DeepSpeed or FSDP."""
    kind = trainer.accelerator.distributed_type.name
    is_sharded = any(hasattr(each, "to_local") for each in trainer.model.parameters())
    return (kind == "NO" or kind.startswith("MULTI_")) and not is_sharded


def report_drop(
    trainer: Any,
    attempt: Attempt,
    step: int,
    batches: list[Any],
    reason: Any = "non_finite",
    *,
    over_budget: bool,
) -> None:
    folder = None
    with harmless("write the examples of a dropped step"):
        folder = write_batches(trainer, attempt, step, batches)
    attempt.send(Dropped(attempt.training, step, reason, folder, over_budget))


class Statistics:
    """Holds a sound copy of what batch normalisation learns in the forward pass."""

    def __init__(self, model: Any) -> None:
        self._live = [each for name, each in model.named_buffers() if ".running_" in f".{name}"]
        self._sound = [each.clone() for each in self._live]

    def settle(self, *, stands: bool) -> None:
        """Keeps what a step has learnt if its update stands, and else undoes it."""
        if self._live:
            pair = (self._sound, self._live)
            torch._foreach_copy_(*pair if stands else reversed(pair))


class Guard:
    """Stands between one Trainer's backward pass and its optimizer.

    The schedule goes on through a dropped step, and the logged rows show no trace of it.
    """

    def __init__(self, trainer: Any, attempt: Attempt, plan: Plan) -> None:
        self._trainer, self._attempt, self._skip_steps = trainer, attempt, {*plan.skip_steps}
        # The example comes back in every epoch. Other ranks would wait for this one's gradients.
        is_alone = attempt.ranks.count == 1
        self._spare_skips = _MOST_OUT_OF_MEMORY if plan.skip_steps and is_alone else 0
        # With fp16, the scaler already drops such updates, and has to see them.
        self._is_checking = plan.drop_budget > 0 and trainer.accelerator.scaler is None
        self._budget = plan.drop_budget
        self._batches: list[Any] = []  # of the present step
        self._is_finite, self._has_norm = True, False
        self._last_loss = torch.zeros((), device=trainer.args.device)
        self._statistics = Statistics(trainer.model)
        self._replaced: list[tuple[Any, str, Any]] = []
        self._replace(trainer, "training_step", self._training_step)
        self._replace(trainer.accelerator, "clip_grad_norm_", self._clip)
        self._replace(trainer.optimizer, "step", self._update)

    def remove(self) -> None:
        while self._replaced:
            owner, name, earlier = self._replaced.pop()
            if earlier is _OWN:
                delattr(owner, name)
            else:
                setattr(owner, name, earlier)

    def _replace(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._replaced.append((owner, name, vars(owner).get(name, _OWN)))
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(functools.partial(wrapper, original)))

    @property
    def _is_skipped(self) -> bool:
        return self._trainer.state.global_step + 1 in self._skip_steps

    def _training_step(self, step: Any, model: Any, inputs: Any, *more: Any, **named: Any) -> Any:
        self._batches.append(inputs)
        if self._is_skipped:
            return self._last_loss
        try:
            loss = step(model, inputs, *more, **named)
        except RuntimeError as error:
            done = self._trainer.state.global_step
            may_skip = self._spare_skips and done not in self._skip_steps  # not two in a row
            if not (may_skip and "out of memory" in str(error)):
                raise
            self._spare_skips -= 1
            self._skip_steps.add(done + 1)
            return self._last_loss
        if math.isfinite(loss):
            self._last_loss = loss
        elif self._is_checking:
            self._is_finite = False
            return self._last_loss
        return loss

    def _clip(self, clip: Any, *given: Any, **named: Any) -> Any:
        """Takes the gradients' norm from Trainer's own clipping, which costs nothing more."""
        norm = None if self._is_skipped else clip(*given, **named)
        if norm is None or not self._is_checking:
            return norm
        self._has_norm = True
        self._is_finite = self._is_finite and math.isfinite(norm)
        return norm if self._is_finite else None

    def _update(self, update: Any, *given: Any, **named: Any) -> Any:
        if self._is_skipped:
            stands = self._drop("out_of_memory")
        else:
            stands = (
                not self._is_checking or self._is_finite_everywhere() or self._drop("non_finite")
            )
        self._batches, self._is_finite, self._has_norm = [], True, False
        self._statistics.settle(stands=stands)
        return update(*given, **named) if stands else None

    def _is_finite_everywhere(self) -> bool:
        if not self._has_norm:
            self._trainer.accelerator.clip_grad_norm_(self._trainer.model.parameters(), math.inf)
        if self._attempt.ranks.count == 1:
            return self._is_finite
        faults = torch.tensor(float(not self._is_finite), device=self._trainer.args.device)
        torch.distributed.all_reduce(faults)
        return not faults.item()

    def _drop(self, reason: Any) -> bool:
        """Reports the step. Returns true if its update has to stand, since the budget is spent."""
        step = self._trainer.state.global_step + 1
        over_budget = reason == "non_finite" and not self._budget
        if over_budget:
            self._is_checking = False
        elif reason == "non_finite":
            self._budget -= 1
        report_drop(
            self._trainer, self._attempt, step, self._batches, reason, over_budget=over_budget
        )
        return over_budget
