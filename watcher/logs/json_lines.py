"""Parses logs of one JSON object a line, whoever writes them."""

from typing import Any

from watcher.frameworks.dialects import ENVELOPES
from watcher.frameworks.entries import flat_numbers
from watcher.logs.figures import place
from watcher.logs.parser import LineParser
from watcher.logs.sidecars import is_sidecar_line, sidecar_row
from watcher.model.rows import Row


class JsonLinesParser(LineParser):
    def row(self, entry: dict[str, Any]) -> Row | None:
        if self.cursor.is_sidecar or is_sidecar_line(entry):
            return sidecar_row(self, entry)
        for name in ENVELOPES:
            if type(entry.get(name)) is dict:
                entry = entry.pop(name) | entry
        return place(self, flat_numbers(entry))
