"""Finds the step of a printed loss, from counts that may start again with each epoch or run."""

import math

from watcher.files.values import MAX_STEP
from watcher.logs.cursor import LogCursor
from watcher.logs.printed_lines import Count, Shape, number_of, total_of, whole_of
from watcher.logs.printed_parts import Parts


class PlaceCursor(LogCursor):
    first_loss: float = math.nan
    last_loss: bytes = b""  # as printed

    # The latest training line's place. `step_base` is the step at which that epoch began.
    count: int = 0
    count_total: int = 0
    first_count: int = 0
    first_epoch: float | None = None
    # What other lines have said since:
    near_epoch: float | None = None
    near_epochs: int = 0
    near_step: tuple[int, int] | None = None  # and its total
    near_bar: tuple[int, int] | None = None


def counted_step(
    cursor: PlaceCursor,
    shape: Shape,
    counter: Count,
    parts: Parts,
    epoch: float | None,
    loss: float,
) -> int | None:
    """Return the step of a line with a count, or `None` for a slower rank's late line."""
    count, total = whole_of(parts[counter.at]), total_of(counter, parts)
    base, before = cursor.step_base, cursor.epoch
    is_same_epoch = epoch == before and total == cursor.count_total and cursor.last_loss
    if is_same_epoch and cursor.count <= count != total and base + count < MAX_STEP:
        cursor.count, cursor.ended = count, False
        return base + count
    epochs_on = epoch - before if epoch is not None and before is not None else 0
    if not cursor.last_loss:
        cursor.first_count = count
        base = int(max(0, (epoch or 0) - 1)) * total if counter.kind != "step" else 0
    elif epochs_on < 0:
        base = _scaled(cursor, base, epoch or 0)
    elif count < cursor.count or (count == cursor.count == cursor.first_count and epochs_on >= 1):
        is_far_back = count < cursor.count - 2 * cursor.gap
        is_at_start = count <= cursor.first_count or (counter.kind != "step" and is_far_back)
        if epochs_on or (is_at_start and not _is_back_at_start(cursor, loss)):
            length = cursor.count_total if cursor.count_total >= cursor.count else 0
            length = length or cursor.count + (cursor.gap if count == 0 else 0) or 1
            base += length * max(1, int(epochs_on))
        elif is_at_start and not shape.epoch:
            base = 0
    base = min(MAX_STEP, base)
    step = min(MAX_STEP, base + count)
    if cursor.step - 2 * cursor.gap <= step < cursor.step and step > cursor.first_count:
        return None
    cursor.step_base, cursor.count, cursor.count_total, cursor.epoch = base, count, total, epoch
    epochs = total_of(shape.epoch, parts) if shape.epoch else cursor.near_epochs
    _note_last_step(cursor, epochs, counts_steps=counter.kind == "step")
    return step


def _note_last_step(cursor: PlaceCursor, epochs: int, *, counts_steps: bool) -> None:
    """Note the run's last step, where the printed totals show it, and whether it is reached."""
    base, total, epoch = cursor.step_base, cursor.count_total, cursor.epoch
    # A step's total may be an epoch's, until the step has been seen to go on into the next.
    is_of_run = counts_steps and not base and (epoch is None or epoch != cursor.first_epoch)
    cursor.ended = False
    if total and is_of_run:
        cursor.max_steps, cursor.ended = total, cursor.count >= total
    elif total and epochs and epoch is not None:
        left = int(epochs - epoch) - (cursor.first_epoch == 0)
        cursor.max_steps = min(MAX_STEP, base + total * (1 + max(0, left)))
        cursor.ended = epoch >= epochs and cursor.count >= total


def uncounted_step(cursor: PlaceCursor, shape: Shape, parts: Parts, epoch: float | None) -> int:
    """Return the step of a line with no count, from the lines near it or by counting."""
    before = cursor.epoch
    epochs_on = epoch - before if epoch is not None and before is not None else 0
    last = max(0, cursor.loss_step) if cursor.last_loss or cursor.loss_step > 0 else -1
    is_fraction = shape.epoch is not None and b"." in parts[shape.epoch.at]
    near = cursor.near_step or (cursor.near_bar if is_fraction or cursor.count_total else None)
    cursor.near_step = cursor.near_bar = None
    if epochs_on < 0 and shape.epoch:
        last, cursor.count_total = _scaled(cursor, last, epoch or 0) - 1, 0
    cursor.epoch, cursor.ended = epoch, False
    if near and near[0] > last and cursor.count_total in (0, near[1]):
        cursor.count_total, cursor.max_steps = near[1], near[1] or None
        return near[0]
    if last < 0:
        step = int(epoch) if epoch is not None and shape.epoch and not is_fraction else 1
    else:
        step = min(MAX_STEP, last + max(1, int(epochs_on)))
    epochs = total_of(shape.epoch, parts) if shape.epoch else 0
    if epochs and not cursor.count_total:
        cursor.max_steps = epochs if step == epoch else None
        cursor.ended = step == epoch == epochs and epochs_on > 0
    return step


def _scaled(cursor: PlaceCursor, step: int, epoch: float) -> int:
    """Scale a step of the latest epoch down to an earlier one, for a run that went back."""
    first, latest = cursor.first_epoch or 0, cursor.epoch or 0
    return int(step * (epoch - first) / (latest - first)) if latest > epoch > first else 0


def _is_back_at_start(cursor: PlaceCursor, loss: float) -> bool:
    """Return whether the loss tells of a new run, where the count could be a new epoch's."""
    last, first = number_of(cursor.last_loss), cursor.first_loss
    if not math.isfinite(last):
        return math.isfinite(loss)
    return abs(loss - first) < abs(loss - last) / 3 and not last / 1.5 <= loss <= last * 1.5
