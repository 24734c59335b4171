"""Joins a checkpoint's rows with those of a live log, and tells when they are not one history."""

import math
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from watcher.frameworks.steps import is_summary
from watcher.frameworks.trainer.saves import same_loss
from watcher.logs.cursor import LogCursor, Record
from watcher.model.rows import Row


class Merged(Struct):
    """The rows up to a checkpoint, and the live ones after it."""

    rows: list[Row]
    live_rows: list[Row]
    merged_until: LogCursor | None  # after the last line that `rows` accounts for
    awaited: list[str]  # kinds of row at the checkpoint's step that the log has yet to show
    agreeing: set[int]  # launches whose losses the checkpoint confirms
    conflicting: set[int]  # and those that it contradicts


def kind(row: Row) -> str:
    if row.loss is not None:
        return "train"
    if row.evals or row.eval_seconds:
        return "eval"
    if is_summary(row):
        return "summary"
    return "other" if row.values else "tick"


def merge(saved: Sequence[Row], records: Sequence[Record], step: int) -> Merged:
    """Join the rows of a checkpoint that was saved at `step` with those of a log."""
    agreeing, conflicting = _compare(saved, records, step)
    records = [record for record in records if record.after.launch not in conflicting]
    unmatched: dict[int, list[int]] = defaultdict(list)
    for index, record in enumerate(records):
        unmatched[record.row.step].append(index)
    timed = {record.row.step for record in records if record.row.seconds is not None}
    twins = [_take_twin(row, unmatched.get(row.step, []), records) for row in saved]
    matched = set(twins)

    rows: list[Row] = []
    done = 0

    def take_log_rows(before_step: int, through: int) -> None:
        nonlocal done
        while done < len(records) and (done <= through or records[done].row.step < before_step):
            if done not in matched:
                rows.append(records[done].row)
            done += 1

    awaited = []
    for row, twin in zip(saved, twins, strict=True):
        take_log_rows(row.step, twin)
        if twin >= 0:
            rows.append(joined(row, records[twin].row))
            continue
        # Its own clock is not the log's.
        rows.append(replace(row, seconds=None) if row.step in timed else row)
        if row.step == step:
            awaited.append(kind(row))
    take_log_rows(step, -1)
    live_rows = [record.row for record in records[done:]]
    merged_until = records[done - 1].after if done else None
    return Merged(rows, live_rows, merged_until, sorted(set(awaited)), agreeing, conflicting)


def _compare(
    saved: Sequence[Row], records: Sequence[Record], step: int
) -> tuple[set[int], set[int]]:
    losses: dict[int, list[float]] = defaultdict(list)
    for row in saved:
        if row.loss is not None:
            losses[row.step].append(row.loss)
    first = min(losses, default=math.inf)
    agreeing, conflicting, unknown = set(), set(), set()
    for record in records:
        row, launch = record.row, record.after.launch
        if row.loss is None or not first <= row.step <= step:
            continue
        if row.step not in losses:
            unknown.add(launch)
        elif any(same_loss(row.loss, loss) for loss in losses[row.step]):
            agreeing.add(launch)
        else:
            conflicting.add(launch)
    return agreeing - conflicting, conflicting | (unknown - agreeing)


def _take_twin(row: Row, candidates: list[int], records: Sequence[Record]) -> int:
    for index in candidates:
        other = records[index].row
        if kind(other) == kind(row) and (
            row.loss is not None
            or not (row.evals and other.evals)
            or not row.evals.keys().isdisjoint(other.evals)
        ):
            candidates.remove(index)
            return index
    return -1


def joined(saved: Row, logged: Row) -> Row:
    """Return one row with the checkpoint's more exact figures, and the log's clock and memory."""
    row = replace(saved, values=logged.values | saved.values)
    if logged.evals:
        row.evals = logged.evals | (row.evals or {})
    if logged.seconds is not None:
        row.seconds = logged.seconds
    for name in ("grad_norm", "epoch", "eval_seconds", "tokens", "rate", "learning_rate", "rl"):
        if getattr(row, name) is None:
            setattr(row, name, getattr(logged, name))
    row.memory = logged.memory or row.memory
    return row
