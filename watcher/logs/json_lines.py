"""Logs of one JSON object a line, whoever writes them."""

import re
from collections.abc import Sequence
from itertools import groupby, repeat
from operator import itemgetter, le, lt
from typing import Any

from watcher.files.content import decode, parse_object
from watcher.files.values import whole
from watcher.frameworks.dialects import DURATIONS, ENVELOPES, SIDECAR_CLOSING, TRAINER_STEPS
from watcher.frameworks.entries import flat_numbers, numbers_of
from watcher.frameworks.key_roles import KeyRoles
from watcher.logs.base import Format
from watcher.logs.figures import date_in, note_time, place
from watcher.logs.parser import LineParser
from watcher.logs.sidecar_lines import JsonLinesCursor, is_sidecar_line, sidecar_row
from watcher.model.rows import Row

_SNIFFED_LINES = 20
_LONG_STRETCH = 16  # lines
_DOCUMENT = re.compile(r'"log_history"\s*:|\[\s*\{[^{}]*"(loss|step)"\s*:')  # or a list of rows


class JsonLinesParser(LineParser):
    cursor_class = JsonLinesCursor
    cursor: JsonLinesCursor

    def row(self, entry: dict[str, Any]) -> Row | None:
        if self.cursor.is_sidecar or is_sidecar_line(entry):
            return sidecar_row(self, self.cursor, entry)
        return place(self, _plain_numbers(entry))

    def feed(self, data: bytes, *, is_last: bool) -> None:
        """Parse line by line, but for the inside of each long stretch in which training goes on."""
        lines = [] if self.options.marks_rows else data.splitlines(keepends=True)
        if len(lines) < _LONG_STRETCH:
            super().feed(data, is_last=is_last)
            return
        start = done = 0
        for keys, group in groupby([parse_object(line) or {} for line in lines[:-1]], tuple):
            entries = list(group)
            if keys and len(entries) >= _LONG_STRETCH:
                super().feed(b"".join(lines[done : start + 1]), is_last=False)
                done = start + 1
                if rows := self._rows_inside(entries):
                    self.pass_over(lines[done : done + len(rows)], rows)
                    done += len(rows)
            start += len(entries)
        super().feed(b"".join(lines[done:]), is_last=is_last)

    def _rows_inside(self, entries: list[dict[str, Any]]) -> list[Row]:
        """Return the rows between the first entry, which has been taken, and the last.

        There are none unless the step rises, and nothing else shows an end or a new launch.
        """
        cursor, translator = self.cursor, self.translator
        if cursor.is_sidecar:
            figures, nested = zip(*map(numbers_of, entries), strict=True)
        else:
            figures, nested = tuple(map(_plain_numbers, entries)), ()
        if any(nested) or len(set(map(tuple, figures))) > 1:
            return []
        for values in figures[1:] if self.options.keys else ():
            translator.plan(values)  # for the second names
        plan = translator.plan(figures[0])
        steps = _rising_steps(figures, plan, TRAINER_STEPS if cursor.is_sidecar else plan.steps)
        if not (steps and cursor.reached <= steps[0] == cursor.step == cursor.loss_step):
            return []
        if cursor.step_base or cursor.in_new_file or not SIDECAR_CLOSING.isdisjoint(entries[0]):
            return []
        for values, step in zip(figures, steps, strict=True):
            values["step"] = step
        rows = list(map(translator.planned_row, steps[1:-1], figures[1:], repeat(plan)))
        for row in rows if plan.wall_clock and not cursor.is_sidecar else ():
            note_time(cursor, row, date_in(row.values, plan))
        return rows


class JsonLinesFormat(Format):
    parser = JsonLinesParser
    run_names = ("trainer_log.jsonl", "logging.jsonl")  # LLaMA-Factory, ms-swift

    def recognizes(self, start: bytes) -> bool:
        return _first_json_line(decode(start)) is not None


def is_json_document(start: bytes) -> bool:
    """Return whether a file that starts so holds a Trainer's state, perhaps among other text."""
    text = decode(start)
    first = _first_json_line(text)
    return bool(_DOCUMENT.search(text)) if first is None else "log_history" in first


def _first_json_line(text: str) -> dict[str, Any] | None:
    """Return the first line that is a JSON object, if at least half of the first lines are."""
    lines = [line for line in text.splitlines() if line.strip()][:_SNIFFED_LINES]
    entries = list(filter(None, (parse_object(line.encode()) for line in lines)))
    return entries[0] if entries and 2 * len(entries) >= len(lines) else None


def _plain_numbers(entry: dict[str, Any]) -> dict[str, float]:
    for name in ENVELOPES:
        if name in entry and type(entry[name]) is dict:
            entry = entry.pop(name) | entry
    return flat_numbers(entry)


def _rising_steps(
    figures: Sequence[dict[str, float]], plan: KeyRoles, step_names: Sequence[str]
) -> list[int]:
    """Return the steps of these training rows, or none unless one launch goes on through them."""

    def column(name: str) -> list[Any]:
        return list(map(itemgetter(name), figures))

    name = next((each for each in step_names if each in figures[0]), None)
    if not (name and plan.loss) or any(len(set(column(each))) > 1 for each in plan.last_steps):
        return []
    steps = [step for step in map(whole, column(name)) if step is not None]
    clocks = [column(each) for each in plan.clocks if each in DURATIONS]
    is_rising = len(steps) == len(figures) and all(map(lt, steps, steps[1:]))
    return steps if is_rising and all(all(map(le, each, each[1:])) for each in clocks) else []
