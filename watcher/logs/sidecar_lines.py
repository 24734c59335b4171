"""The lines that LLaMA-Factory and ms-swift log beside their checkpoints."""

from typing import Any

from xxhash import xxh3_64_digest

from watcher.files.values import MAX_STEP, amount, whole
from watcher.frameworks.catalog import TRAINER
from watcher.frameworks.dialects import LAST_STEPS, SIDECAR_CLOSING, SIDECAR_MARKS, SIDECAR_PROGRESS
from watcher.frameworks.entries import numbers_of, step_of
from watcher.frameworks.steps import is_summary
from watcher.logs.parser import LineCursor, Parser
from watcher.model.codec import pack
from watcher.model.job import Failure
from watcher.model.rows import Row


class JsonLinesCursor(LineCursor):
    is_sidecar: bool = False  # it is LLaMA-Factory's or ms-swift's
    figures: bytes = b""  # digest of the last line's step and losses


def is_sidecar_line(entry: dict[str, Any]) -> bool:
    # Early versions of ms-swift have a plain `global_step`.
    swift = "train_speed(iter/s)" in entry and "global_step" in entry
    return swift or not SIDECAR_MARKS.isdisjoint(entry)


def sidecar_row(parser: Parser, cursor: JsonLinesCursor, entry: dict[str, Any]) -> Row | None:
    """Return the row of a line that LLaMA-Factory or ms-swift wrote beside its checkpoints."""
    if not SIDECAR_CLOSING.isdisjoint(entry):
        _close(cursor, entry)
        return None
    values, nested = numbers_of(entry)
    step, total = step_of(values), step_of(values, LAST_STEPS) or None
    plan = parser.translator.plan(values)
    trains, measures = plan.loss is not None, not SIDECAR_PROGRESS.issuperset(values)
    if step is None:
        if not (cursor.launch and (trains or plan.evals or "train_loss" in values)):
            cursor.foreign += 1
            return None
        step = min(MAX_STEP, cursor.loss_step + (cursor.gap or 1)) if trains else cursor.step
        total = cursor.max_steps
    if trains or not cursor.is_sidecar:
        # LLaMA-Factory logs a reward only in its PPO stage, whose saves have no state file.
        is_ppo = "current_steps" in values and "reward" in values
        cursor.is_sidecar = cursor.marks_end = True
        cursor.framework = None if is_ppo else TRAINER.name
    elapsed = amount(values.get("elapsed_time"))
    clock_restarted = elapsed is not None and elapsed < (cursor.elapsed or 0) - 1
    # Where several ranks write a row, only their timings differ.
    losses = [(name, values[name]) for name in plan.losses]
    figures, before = xxh3_64_digest(pack((step, losses))), cursor.figures
    cursor.figures = figures
    if losses and figures == before and not clock_restarted:
        return None
    went_back = step < cursor.step
    if trains:
        cursor.failure = None
        if cursor.ended and not clock_restarted and step > cursor.step:
            cursor.ended = False
        elif not cursor.launch or clock_restarted or went_back or step <= cursor.loss_step:
            parser.relaunch(step - 1)
    elif not cursor.launch:
        parser.relaunch(step - 1)
    elif total != cursor.max_steps or (went_back and not clock_restarted):
        # An evaluation or a prediction after training counts its own batches as steps.
        step, total = cursor.step, cursor.max_steps
    elif clock_restarted and measures:
        parser.relaunch(step or -1)
    cursor.step, cursor.max_steps = max(step, cursor.step), total or cursor.max_steps
    cursor.elapsed = elapsed if elapsed is not None else cursor.elapsed
    if not measures:
        # Before the last step, such a line may be an evaluation whose name the log leaves out.
        cursor.ended = cursor.ended or _at_last_step(cursor)
        return None
    row = parser.translator.row(cursor.step, values, nested)
    cursor.ended = cursor.ended or is_summary(row)
    return row


def _close(cursor: JsonLinesCursor, entry: dict[str, Any]) -> None:
    """Note ms-swift's closing line. It is written after a crash too, so alone it is a failure."""
    if not cursor.launch:
        return
    cursor.step = max(cursor.step, whole(entry.get("global_step")) or 0)
    history = entry.get("log_history")
    last = history[-1] if isinstance(history, list) and history else None
    if cursor.ended or _at_last_step(cursor) or (isinstance(last, dict) and "train_loss" in last):
        cursor.ended = True
    elif cursor.is_sidecar:
        cursor.failure = Failure("exception")


def _at_last_step(cursor: JsonLinesCursor) -> bool:
    return cursor.max_steps is not None and cursor.step >= cursor.max_steps
