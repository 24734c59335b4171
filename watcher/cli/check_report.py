"""The readable report of `watcher check`."""

from collections.abc import Sequence

from watcher.cli.terminal import STYLES, Terminal
from watcher.model.status import RunDetail
from watcher.model.text import number
from watcher.present import ranking, status_text


def print_report(details: Sequence[RunDetail], unreadable: int = 0) -> None:
    terminal = Terminal()
    ranked = ranking.worst_history_first(details)
    for index, detail in enumerate(ranked):
        if index:
            terminal.line()
        _print_run(terminal, detail)
        _print_incidents(terminal, detail)
    terminal.blind_spots([detail.status for detail in ranked])
    if ranked:
        terminal.line()
    worst = ranking.history_tone(ranked[0]) if ranked else "idle"
    terminal.paragraph((status_text.check_summary(ranked, unreadable), STYLES[worst]))


def _print_run(terminal: Terminal, detail: RunDetail) -> None:
    run = detail.status
    terminal.paragraph(
        terminal.mark(ranking.history_tone(detail)),
        (run.name, "bold"),
        f"  {status_text.state_on_disk(detail)}, {status_text.progress(run)}",
        hang=2,
    )
    terminal.line((run.run, "dim"), indent=2)
    label, latest, _ = status_text.figure(run)
    if latest is not None:
        whole = next((chart.points for chart in detail.charts if chart.kind == label), [])
        values = [value for _, value in whole] or [latest]
        bars = terminal.sparkline(values, 40)
        ends = f"{' ' if bars else ''}{number(values[0])} to {number(latest)}"
        terminal.paragraph(f"{label} ", (bars, "blue"), ends, indent=2)
    if run.blind:
        terminal.paragraph((f"blind: {', '.join(sorted(run.blind))}", "dim"), indent=2, hang=2)
    if detail.uncharted:
        terminal.paragraph((status_text.uncharted(detail), "dim"), indent=2, hang=2)


def _print_incidents(terminal: Terminal, detail: RunDetail) -> None:
    advised = {""}
    for incident in detail.incidents:
        terminal.line()
        terminal.incident(incident, indent=2)
        if incident.end_step is not None and incident.last_good_checkpoint:
            terminal.line(("Saved before it: ", "dim"), incident.last_good_checkpoint, indent=4)
        if incident.advice not in advised:
            advised.add(incident.advice)
            terminal.paragraph(("Try: ", "dim"), incident.advice, indent=4)
    if detail.way_back:
        terminal.line()
    for fact in detail.way_back:
        if fact.is_to_copy:
            terminal.line((f"{fact.label}:", "dim"), indent=2)
            terminal.line((fact.text, "green"), indent=4)
        else:
            terminal.paragraph((f"{fact.label}: ", "dim"), fact.text, indent=2, hang=2)
