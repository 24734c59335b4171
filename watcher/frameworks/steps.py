"""Follows a history's steps, to recover that of a row that was logged without one."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from watcher.files.values import MAX_STEP, number, whole
from watcher.model.rows import Row


def is_summary(row: Row) -> bool:
    """Return whether this is the row that Trainer logs when `train()` returns."""
    return row.loss is None and "train_loss" in row.values and "learning_rate" not in row.values


class Cadence(Struct, frozen=True):
    """What a state file says about the spacing of its rows."""

    logging_steps: int | None = None
    eval_steps: int | None = None
    steps_per_epoch: float | None = None

    @classmethod
    def of(cls, header: Mapping[str, Any]) -> "Cadence":
        step, epoch = whole(header.get("global_step")), number(header.get("epoch"))
        return cls(
            whole(header.get("logging_steps")),
            whole(header.get("eval_steps")),
            step / epoch if step and epoch and epoch > 0 else None,
        )


class Trail(Struct):
    """What the rows so far say about the next one."""

    step: int = 0
    epoch: float | None = None
    loss_step: int = 0
    gap: int = 0  # between the last two training rows
    summary_step: int | None = None  # unless training went on after it
    clock: str = ""
    loss_key: str = ""

    def follow(self, rows: Sequence[Row]) -> None:
        if not rows:
            return
        self.step, self.epoch = rows[-1].step, rows[-1].epoch
        steps: list[int] = []
        summary_step = None
        for row in reversed(rows):
            if row.loss is not None:
                steps.append(row.step)
                if len(steps) == 2:
                    break
            elif not steps and summary_step is None and is_summary(row):
                summary_step = row.step
        if steps or summary_step is not None:
            self.summary_step = summary_step
        for step in reversed(steps):
            self.gap, self.loss_step = max(0, step - self.loss_step), step


def guess_step(values: Mapping[str, float], trail: Trail, cadence: Cadence) -> int:
    """Return the step that the logging cadence suggests, unless the row's epoch rules it out."""
    epoch = values.get("epoch")
    if "loss" in values:
        gap = cadence.logging_steps or trail.gap or 1
        guesses = [(trail.loss_step // gap + 1) * gap]
    else:
        guesses = [trail.step]
        if epoch == trail.epoch:
            return trail.step
        if cadence.eval_steps:
            guesses.append((trail.step // cadence.eval_steps + 1) * cadence.eval_steps)
    per_epoch = cadence.steps_per_epoch or (trail.step / trail.epoch if trail.epoch else None)
    if epoch is not None and per_epoch and 0 <= (estimate := epoch * per_epoch) < MAX_STEP:
        rounded = epoch == round(epoch, 2)  # as transformers logs it up to 4.39
        slack = 0.5 + (0.005 * per_epoch if rounded else 0)
        guesses = [guess for guess in guesses if abs(guess - estimate) <= slack]
        guesses.append(round(estimate))
    return min(MAX_STEP, max(trail.step, guesses[0]))
