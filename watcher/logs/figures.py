"""Turns any trainer's figures into rows: finds each one's step, and notices a restart."""

from watcher.files.values import MAX_STEP, whole
from watcher.frameworks.entries import step_of
from watcher.frameworks.key_roles import KeyRoles
from watcher.frameworks.steps import is_summary
from watcher.logs.cursor import LogCursor
from watcher.logs.parser import Parser
from watcher.model.rows import Row

_KEYS_SHOWN = 40
# A row with no loss that is this many logging intervals ahead counts something other than steps.
_FAR_AHEAD = 20
_DATES = (1e9, 1e10)  # in seconds since 1970; outside them, `time` is no date


def place(
    parser: Parser, values: dict[str, float], step: int | None = None, time: float | None = None
) -> Row | None:
    """Return the row of these figures, if they make one, and move the parser's cursor to it.

    Without a `step`, both the step and the time are looked for among the figures.
    """
    cursor = parser.cursor
    plan = parser.translator.plan(values)
    if step is None:
        step = step_of(values, plan.steps)
        parser.counted_step = step is None
        time = date_in(values, plan)
    if plan.loss:
        epoch = values[plan.epoch] if plan.epoch else None
        if (
            step is None
            or not step > cursor.loss_step >= 0
            or cursor.in_new_file
            or cursor.step_base
        ):
            step = _training_step(parser, step, epoch)
        cursor.epoch, cursor.ended = epoch, False
    else:
        if not cursor.loss_key and len(cursor.keys) < _KEYS_SHOWN:
            cursor.keys = tuple(dict.fromkeys([*cursor.keys, *values]))[:_KEYS_SHOWN]
        if step is None and not (cursor.loss_key and plan.evals):
            cursor.foreign += 1
            return None
        # A script may evaluate its untrained model before it resumes.
        is_stale = cursor.in_new_file and cursor.loss_key and (step or 0) < cursor.step
        if is_stale or not plan.measures:
            return None
        step = _other_step(parser, step, plan)
    cursor.step = values["step"] = step
    row = parser.translator.planned_row(step, values, plan)
    if plan.last_steps:
        _note_total(parser, step_of(values, plan.last_steps) or 0)
    if not plan.loss and "train_runtime" in values and is_summary(row):
        cursor.ended = True
    else:
        note_time(cursor, row, time)
    if row.seconds is not None:
        if row.evals and not (plan.loss or row.eval_seconds) and cursor.elapsed is not None:
            row.eval_seconds = max(0.0, row.seconds - cursor.elapsed) or None  # at most
        cursor.elapsed = row.seconds
    return row


def date_in(values: dict[str, float], plan: KeyRoles) -> float | None:
    time = values[plan.wall_clock] if plan.wall_clock else 0.0
    return time if _DATES[0] < time < _DATES[1] else None


def note_time(cursor: LogCursor, row: Row, time: float | None) -> None:
    """Give the row its seconds since the launch, if its date is known."""
    if time is not None:
        cursor.began_at = cursor.began_at or time
        row.seconds = time - cursor.began_at if time > cursor.began_at else 0.0


def _training_step(parser: Parser, logged: int | None, epoch: float | None) -> int:
    cursor = parser.cursor
    last, last_epoch = cursor.loss_step, cursor.epoch
    if logged is not None:
        step = logged + cursor.step_base
    elif last < 0:  # rows are counted, from the epoch as Keras's CSV has it
        step = 1 if epoch is None else whole(epoch) or 0
    else:
        step = last + (cursor.gap or 1)
    went_back = step <= last and not cursor.in_new_file
    if went_back and logged is not None and epoch is not None and last_epoch not in (None, epoch):
        # A step that starts again with each epoch is no restart.
        cursor.step_base = last + (logged == 0) if epoch > (last_epoch or 0) else 0
        step = logged + cursor.step_base
    step = min(step, MAX_STEP)
    if step < last or cursor.in_new_file or not cursor.launch:
        _restart(parser, step)
    return step


def _other_step(parser: Parser, logged: int | None, plan: KeyRoles) -> int:
    cursor = parser.cursor
    step = cursor.step if logged is None else min(MAX_STEP, logged + cursor.step_base)
    if cursor.loss_key:
        near = step <= max(0, cursor.loss_step) + _FAR_AHEAD * max(1, cursor.gap)
        return step if near and step > cursor.step else cursor.step
    if not cursor.launch or cursor.in_new_file or (plan.evals and step < cursor.step):
        _restart(parser, step)
    return max(step, cursor.step)


def _restart(parser: Parser, step: int) -> None:
    cursor = parser.cursor
    if not cursor.in_new_file and cursor.launch:
        cursor.began_at = 0.0
    cursor.in_new_file = False
    parser.relaunch(step - 1)


def _note_total(parser: Parser, total: int) -> None:
    """Note the last step. Some scripts mean by `total_steps` those so far, which ends nothing."""
    cursor = parser.cursor
    if total == cursor.max_steps:
        cursor.ended = cursor.step >= total
    else:
        cursor.max_steps = total if total > cursor.step else None
