"""Parses logs of one JSON object a line, whoever writes them."""

from typing import Any

from watcher.model.rows import Row
from watcher.sources.dialects import ENVELOPES
from watcher.sources.entries import flat_numbers
from watcher.sources.logs.figures import place
from watcher.sources.logs.parser import LineParser
from watcher.sources.logs.sidecars import is_sidecar_line, sidecar_row


class JsonLinesParser(LineParser):
    def row(self, entry: dict[str, Any]) -> Row | None:
        if self.cursor.is_sidecar or is_sidecar_line(entry):
            return sidecar_row(self, entry)
        for name in ENVELOPES:
            if type(entry.get(name)) is dict:
                entry = entry.pop(name) | entry
        return place(self, flat_numbers(entry))
