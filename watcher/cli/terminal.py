"""Printing for people. Text is never read as markup, and control characters are spelled out."""

import os
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from watcher.model.status import IncidentRecord, RunStatus
from watcher.model.text import printable, resume_argument, sparkline
from watcher.present import status_text
from watcher.present.ranking import Tone

Part = str | tuple[str, str]  # text, or text and its style
STYLES = {"critical": "bold red", "warning": "yellow", "info": "cyan", "good": "green", "idle": ""}
_WIDEST_PROSE = 100


class Terminal:
    def __init__(self) -> None:
        self._console = Console(highlight=False)
        self._unicode = self._console.encoding.startswith("utf")
        self.width = self._console.width

    def line(self, *parts: Part, indent: int = 0) -> None:
        """Print a line that is never broken or cut, so that a path can be pasted."""
        self._console.print(Text(" " * indent) + _text(parts), soft_wrap=True)

    def paragraph(self, *parts: Part, indent: int = 0, hang: int = 0) -> None:
        """Print text, wrapped between words only, since a word may be a path."""
        width = min(self.width, _WIDEST_PROSE)
        line, has_words = Text(" " * indent), False
        text = _text(parts)
        fits = indent + text.cell_len <= width  # splitting is slow, and a large tree has many lines
        for word in [text] if fits else text.split(" "):
            if has_words and line.cell_len + 1 + word.cell_len > width:
                self._console.print(line, soft_wrap=True)
                line, has_words = Text(" " * (indent + hang)), False
            line.append(" " if has_words else "").append_text(word)
            has_words = True
        self._console.print(line, soft_wrap=True)

    def mark(self, tone: Tone) -> Part:
        """Return a tone's mark. Marks differ in shape too, for pipes and colour-blind eyes."""
        marks = {"critical": "✗x", "warning": "!!", "good": "✓+", "idle": "·-"}[tone]
        return f"{marks[0 if self._unicode else 1]} ", STYLES[tone]

    def sparkline(self, values: Sequence[float], width: int) -> str:
        return sparkline(values, width) if self._unicode else ""

    def incident(self, incident: IncidentRecord, indent: int, *, when: str = "") -> None:
        notes = f", {handled}" if (handled := status_text.handling(incident)) else ""
        self.paragraph(
            severity_and_rule(incident),
            f" {status_text.step_range(incident)}{notes}",
            indent=indent,
        )
        indent += 2
        if when:
            self.paragraph((when, "dim"), indent=indent)
        self.paragraph(status_text.account(incident), indent=indent)
        if cause := status_text.cause(incident):
            self.line(("Cause: ", "dim"), cause, indent=indent)
        if evidence := status_text.evidence(incident):
            self.line(("Evidence: ", "dim"), evidence, indent=indent)
        for action in incident.actions:
            self.paragraph(("Action: ", "dim"), action, indent=indent)

    def last_good(self, path: str | None, indent: int) -> None:
        if path and os.path.basename(path).startswith("checkpoint-"):
            path = resume_argument(path)
        answer = (path, "green") if path else "none on disk"
        self.line(("Last good checkpoint: ", "dim"), answer, indent=indent)

    def blind_spots(self, runs: Sequence[RunStatus], kind: str = "run") -> None:
        spots = status_text.blind_spots(runs, kind)
        if spots:
            self.line()
            self.line(("Blind rules", "bold"))
        for rule, reason, where in spots:
            place = f" {where}" if where else ""
            self.paragraph((rule, "cyan"), (f"{place}: ", "dim"), reason, indent=2, hang=2)


def severity_and_rule(incident: IncidentRecord) -> Part:
    style = "dim" if incident.acknowledged else STYLES[incident.severity.value]
    return f"{incident.severity} {incident.rule}", style


def _text(parts: Sequence[Part]) -> Text:
    pairs = [(part, "") if isinstance(part, str) else part for part in parts]
    return Text.assemble(*((printable(text), style) for text, style in pairs))
