"""Adds what a run's other logs know to the rows of its leading log and its checkpoint."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter

from msgspec.structs import replace

from watcher.frameworks.dialects import TRAINER_STEPS
from watcher.history.merge import joined, kind
from watcher.logs.cursor import LogCursor, Record
from watcher.model.rows import Row

_FIELDS = ("loss", "grad_norm", "eval_seconds", "tokens", "rate", "memory", "learning_rate", "rl")
_ANY_ROW = frozenset({*TRAINER_STEPS, "epoch"})


def due(records: Sequence[Record], lead: LogCursor, *, waits: bool) -> Sequence[Record]:
    """Return the records before the first that the leading log may be about to show too."""
    if waits:
        for index, record in enumerate(records):
            row = record.row
            if row.step >= lead.step + lead.ended and not (
                row.loss is not None and row.step <= lead.loss_step
            ):
                return records[:index]
    return records


def with_extras(
    rows: list[Row], extras: Iterable[Row], given: dict[str, int], since: int
) -> list[Row]:
    """Return the rows with whatever the extra ones add to them.

    `given` holds the last step of each key in earlier rows, which ended at `since`. It is updated.
    """
    rows, places = list(rows), defaultdict(list)
    for index, row in enumerate(rows):
        places[row.step].append(index)
    for extra in extras:
        twins = places[extra.step]
        unseen = _without_repeats(extra, [rows[index] for index in twins], given)
        if unseen is None:
            continue
        twin = next((index for index in twins if kind(rows[index]) == kind(extra)), None)
        if twin is not None:
            rows[twin] = joined(rows[twin], unseen)
        else:
            twins.append(len(rows))
            rows.append(replace(unseen, step=max(since, extra.step), loss=None, grad_norm=None))
    rows.sort(key=attrgetter("step"))
    for row in rows:
        given.update(dict.fromkeys(_names(row), row.step))
    return rows


def _names(row: Row) -> list[str]:
    return [*row.values, *(f".{name}" for name in _FIELDS if getattr(row, name) not in (None, ()))]


def _without_repeats(row: Row, beside: list[Row], given: dict[str, int]) -> Row | None:
    taken = {name for other in beside for name in _names(other)}
    new = {name for name in _names(row) if name not in taken and given.get(name, -1) < row.step}
    if new <= _ANY_ROW:
        return None
    values = {name: value for name, value in row.values.items() if name in new}
    evals = {name: value for name, value in (row.evals or {}).items() if name in new}
    fields = {name: getattr(row, name) for name in _FIELDS if f".{name}" in new}
    return Row(row.step, values, epoch=row.epoch, evals=evals or None, **fields)
