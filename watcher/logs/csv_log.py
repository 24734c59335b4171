"""Logs that are a table with a header, as Lightning, Keras, pandas or a spreadsheet saves it."""

import csv
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from watcher.files.content import decode
from watcher.files.names import LIGHTNING_VERSION
from watcher.files.values import number
from watcher.frameworks.dialects import EPOCHS, LOSSES, STEPS, plain
from watcher.frameworks.entries import flat_numbers
from watcher.logs.base import HEAD_BYTES, Folders, Format, Head, Log
from watcher.logs.figures import place
from watcher.logs.parser import LineCursor, LineParser
from watcher.model.rows import Row

_ENDS = "\r\n\N{BYTE ORDER MARK}\x1a"
_DELIMITERS = ",;\t|"
_KNOWN = frozenset({*STEPS, *LOSSES, *EPOCHS})
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A)")  # but not a spreadsheet's #DIV/0!
_WRAPPED = re.compile(r"^(?:tensor\(|np\.float\d+\(|=\"|')([^,)\"]+).*|%$")
_GROUP_SPACE = re.compile(r"(?<=\d)[\s'](?=\d{3}\b)")
_DECIMAL_COMMA = re.compile(r"[-+\N{MINUS SIGN}]?[\d.]*\d,\d+([eE][-+]?\d+)?")
_DOTTED_GROUPS = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+")
_STEP_COLUMN = re.compile(rb'(^|[,;\t])[" ]*(global_)?step[" ]*([,;\t\r]|$)', re.IGNORECASE)
_HEADER_LINES = 6  # a title may come first


class CsvCursor(LineCursor):
    columns: tuple[str, ...] = ()
    delimiter: str = ","
    decimal_comma: bool = False


class CsvParser(LineParser):
    cursor_class = CsvCursor
    cursor: CsvCursor
    shows_its_end = False

    def entry(self, line: bytes) -> dict[str, Any] | None:
        cursor = self.cursor
        text = unicodedata.normalize("NFKC", line.decode(errors="replace")).strip(_ENDS)
        if not text.strip(f"{_DELIMITERS} ") or text.startswith(("sep=", "```")):
            return {}
        if _COMMENT.match(text):  # numpy writes its header as one
            self._take_header(text.lstrip("# "))
            return {}
        cells = _cells(text, cursor.delimiter)
        if any(cells[len(cursor.columns) :]) or not any(map(_is_figure, cells)):
            return {} if self._take_header(text) or not cursor.launch else None
        if cursor.delimiter != "," or '"' in text:
            cursor.decimal_comma = cursor.decimal_comma or any(map(self._has_decimal_comma, cells))
        pairs = zip(cursor.columns, cells, strict=False)
        return {name: self._figure(cell) for name, cell in pairs if name and cell}

    def row(self, entry: dict[str, Any]) -> Row | None:
        if str in map(type, entry.values()):
            self.cursor.damaged += any(
                type(cell) is str and "loss" in name.lower() and any(map(str.isdigit, cell))
                for name, cell in entry.items()
            )
        return place(self, flat_numbers(entry)) if entry else None

    def _take_header(self, text: str) -> bool:
        """Take the line as the header if it can be one. A title may precede it, or a resume."""
        cursor = self.cursor
        delimiter = max(_DELIMITERS, key=lambda each: len(_cells(text, each)))
        names = _cells(text, delimiter)
        is_known = not _KNOWN.isdisjoint(map(plain, names))
        if any(map(_is_figure, names)) or (cursor.launch and not is_known):
            return False
        if is_known or _KNOWN.isdisjoint(map(plain, cursor.columns)):
            cursor.columns, cursor.delimiter = tuple(names), delimiter
        return True

    def _has_decimal_comma(self, cell: str) -> bool:
        """Return whether the cell proves it. `1,234` does so only between semicolons."""
        if not _DECIMAL_COMMA.fullmatch(cell):
            return False
        return self.cursor.delimiter == ";" or number(cell) is None

    def _figure(self, cell: str) -> float | str:
        if self.cursor.decimal_comma:
            if _DECIMAL_COMMA.fullmatch(cell) or _DOTTED_GROUPS.fullmatch(cell):
                cell = cell.replace(".", "")
            cell = cell.replace(",", ".")
        found = number(cell)
        if found is None:
            found = number(_GROUP_SPACE.sub("", _WRAPPED.sub(r"\1", cell)))
        return cell if found is None else found


class CsvFormat(Format):
    parser = CsvParser
    names = r"metrics\.csv"  # Lightning
    paths = r"(?i).*\.[ct]sv"
    is_rewritten = True  # by Lightning, for each new column

    def owners(
        self, folder: str, names: Sequence[str], around: Folders
    ) -> Iterator[tuple[str, str]]:
        for path in (os.path.join(folder, name) for name in names):
            if LIGHTNING_VERSION.search(folder) or around.head(path).is_log:
                yield folder, path

    def series(self, names: Sequence[str], has_loss: Callable[[str], bool]) -> list[list[str]]:
        """Join the tables of Lightning's later versions to that of the first."""
        later = [name for name in names if LIGHTNING_VERSION.search(os.path.dirname(name))]
        joined = [name for name in names if later and name == "metrics.csv"]
        joined += sorted(later, key=lambda name: (len(name), name))
        return [[name] for name in names if name not in joined] + [joined] * bool(joined)

    def recognizes(self, start: bytes) -> bool:
        lines = [line for line in decode(start).splitlines() if line.strip()][: _HEADER_LINES + 1]
        return any(
            len(names := _cells(header, delimiter)) == len(cells := _cells(row, delimiter)) > 1
            and any(name in _KNOWN or name.endswith("loss") for name in map(plain, names))
            and not any(map(_is_figure, names))
            and any(map(_is_figure, cells))
            for header, row in pairwise(lines)
            for delimiter in _DELIMITERS
        )

    def read_head(self, log: Log, known: int) -> Head:
        path, size = log.file.path, log.file.stamp[1]
        # Many a metrics.csv holds final scores, or is no part of training at all.
        lines = self.read(path, 0, HEAD_BYTES).splitlines()[:_HEADER_LINES]
        has_steps = any(map(_STEP_COLUMN.search, lines))
        return Head(has_steps, may_become_log=not size, is_final=has_steps or size >= HEAD_BYTES)


def _cells(text: str, delimiter: str) -> list[str]:
    try:
        return [
            c.strip() for c in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
        ]
    except csv.Error:
        return []


def _is_figure(cell: str) -> bool:
    return bool(cell) and number(cell.replace(",", ".")) is not None
