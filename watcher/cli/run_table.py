"""The table of `watcher status`. rich's own cannot put incidents under a row, and is slow."""

from collections.abc import Collection, Sequence

from rich.cells import cell_len

from watcher.cli.terminal import Terminal, severity_and_rule
from watcher.model.status import RunStatus, Silence
from watcher.model.text import duration, number, printable
from watcher.present import ranking, status_text

_HEADINGS = ("STATE", "STEP", "DONE", "LEFT", "LOSS", "", "SEEN")
_ALIGNMENT = "<>>>><>"
_MARK_WIDTH = 2


class RunTable:
    """Prints runs in groups, with columns that fit all the runs that it was given."""

    def __init__(
        self,
        terminal: Terminal,
        runs: Sequence[RunStatus],
        silences: Sequence[Silence],
        unwatched: Collection[str],
        now: float,
    ) -> None:
        self._terminal, self._silences, self._unwatched = terminal, silences, unwatched
        self._now = now
        self._cells = {run.run: self._cells_of(run) for run in runs}
        columns = zip(_HEADINGS, *self._cells.values(), strict=True)
        self._widths = [max(map(len, column)) for column in columns]
        room = terminal.width - _MARK_WIDTH - len(self._aligned(_HEADINGS))
        widths = (cell_len(printable(run.name)) for run in runs)
        self._name_width = max([len("RUN"), *(width for width in widths if width <= room)])

    def print(self, runs: Sequence[RunStatus], *, in_full: bool) -> None:
        if runs:
            headings = "RUN".ljust(self._name_width) + self._aligned(_HEADINGS)
            self._terminal.line((headings, "dim"), indent=_MARK_WIDTH)
        for run in runs:
            self._print_figures(run)
            self._print_notes(run, in_full)

    def _print_figures(self, run: RunStatus) -> None:
        terminal, name = self._terminal, printable(run.name)
        tone = ranking.run_tone(run, self._now)
        mark = terminal.mark("idle" if tone == "good" and run.run in self._unwatched else tone)
        padding, cells = self._name_width - cell_len(name), self._aligned(self._cells[run.run])
        if padding >= 0:
            terminal.line(mark, (name, "bold"), " " * padding, cells)
        else:  # runs of a sweep may differ in any one character, so a name is never cut
            terminal.line(mark, (name, "bold"))
            terminal.line(cells, indent=_MARK_WIDTH + self._name_width)

    def _print_notes(self, run: RunStatus, in_full: bool) -> None:
        terminal = self._terminal
        for incident in ranking.open_incidents(run):
            if in_full and not incident.acknowledged:
                terminal.incident(incident, indent=4)
            else:
                notes = [status_text.step_range(incident), status_text.cause(incident)]
                about = ", ".join(filter(None, [*notes, status_text.handling(incident)]))
                terminal.paragraph(severity_and_rule(incident), " ", about, indent=4, hang=2)
        if in_full:
            terminal.last_good(run.last_good_checkpoint, indent=4)
        notes = status_text.silenced(run, self._silences, self._now)
        if run.state == "unreadable" and run.problem:
            notes.append(run.problem)
        if run.state == "running" and run.run in self._unwatched:
            notes.append("not watched now; this is what was last known")
        for note in notes:
            terminal.paragraph((note, "dim"), indent=4, hang=2)

    def _aligned(self, cells: Sequence[str]) -> str:
        columns = zip(cells, _ALIGNMENT, self._widths, strict=True)
        return "".join(f"  {cell:{side}{width}}" for cell, side, width in columns).rstrip()

    def _cells_of(self, run: RunStatus) -> tuple[str, ...]:
        percent, figure = status_text.percent_done(run), status_text.figure(run)
        label = "" if figure.label == "loss" else f"{figure.label} "
        return (
            run.state,
            f"{run.step:,}",
            "-" if percent is None else f"{percent}%",
            status_text.time_left(run) or "-",
            "-" if figure.value is None else label + number(figure.value),
            self._terminal.sparkline(figure.recent, 8),
            "-" if run.alive_at is None else duration(self._now - run.alive_at).split()[0],
        )
