"""`watcher status`: the runs, worst first, and the health of the daemon."""

import argparse
import time
from collections.abc import Sequence

from msgspec import structs
from rich.cells import cell_len

from watcher.cli.terminal import STYLES, Terminal, severity_and_rule
from watcher.config.load import load_config
from watcher.model import strict_json
from watcher.model.status import Health, RunStatus, Silence
from watcher.model.text import duration, number, printable
from watcher.store.store import Store
from watcher.web import wording

_HEADINGS = ("STATE", "STEP", "DONE", "LEFT", "LOSS", "", "SEEN")
_ALIGNMENT = "<>>>><>"
_MARK_WIDTH = 2


def run(args: argparse.Namespace) -> int:
    now = time.time()
    with Store(load_config(args.config, secrets=False).state_dir, role="reader") as fleet:
        health, runs, silences = fleet.health(), fleet.runs(), fleet.silences(now)
    runs = wording.worst_first(runs)
    if args.format == "json":
        daemon = {"ok": health.ok, **structs.asdict(health)}
        print(strict_json.dumps({"daemon": daemon, "runs": runs, "silences": silences}))
    else:
        print_status(health, runs, silences, now)
    return 0


def print_status(
    health: Health, runs: Sequence[RunStatus], silences: Sequence[Silence], now: float
) -> None:
    terminal = Terminal()
    _print_health(terminal, health, now)
    terminal.line()
    if runs:
        _print_table(terminal, runs, now)
        terminal.line()
    terminal.paragraph(wording.fleet_summary(runs))
    if silences:
        terminal.line()
        terminal.line(("Silences", "bold"))
    for silence in silences:
        terminal.paragraph(f"{silence.id}: {wording.muting(silence, now)}", indent=2, hang=2)
    terminal.blind_spots(runs)


def _print_health(terminal: Terminal, health: Health, now: float) -> None:
    mark = terminal.mark("good" if health.ok else "critical")
    terminal.paragraph(mark, wording.daemon(health, now), hang=2)
    for problem in health.problems:
        terminal.paragraph((problem, STYLES["critical"]), indent=2, hang=2)
    for incident in health.incidents:
        about = f" {incident.run}: {incident.message}"
        terminal.paragraph(severity_and_rule(incident), about, indent=2, hang=2)
    if health.running and not health.destinations:
        terminal.paragraph((wording.NO_DESTINATION, STYLES["warning"]), indent=2)
    for destination in health.destinations:
        style = "dim" if destination.failing_since is None else STYLES["critical"]
        state = wording.delivery(destination, now)
        terminal.paragraph(f"{destination.name}: ", (state, style), indent=2, hang=2)


def _print_table(terminal: Terminal, runs: Sequence[RunStatus], now: float) -> None:
    """By hand: rich's table cannot put incidents under a row, and is slow at 1,000 of them."""
    rows = [_cells(terminal, each, now) for each in runs]
    widths = [max(map(len, column)) for column in zip(_HEADINGS, *rows, strict=True)]

    def aligned(cells: Sequence[str]) -> str:
        columns = zip(cells, _ALIGNMENT, widths, strict=True)
        return "".join(f"  {cell:{side}{width}}" for cell, side, width in columns).rstrip()

    blind_everywhere = set.intersection(*(set(each.blind) for each in runs))  # said once, below
    names = [printable(each.name) for each in runs]
    room = terminal.width - _MARK_WIDTH - len(aligned(_HEADINGS))
    name_width = max([len("RUN"), *(width for width in map(cell_len, names) if width <= room)])
    terminal.line(("RUN".ljust(name_width) + aligned(_HEADINGS), "dim"), indent=_MARK_WIDTH)
    for each, name, cells in zip(runs, names, rows, strict=True):
        mark, padding = terminal.mark(wording.run_tone(each)), name_width - cell_len(name)
        if padding >= 0:
            terminal.line(mark, (name, "bold"), " " * padding, aligned(cells))
        else:  # runs of a sweep may differ in any one character, so a name is never cut
            terminal.line(mark, (name, "bold"))
            terminal.line(aligned(cells), indent=_MARK_WIDTH + name_width)
        for incident in wording.open_incidents(each):
            about = f" {wording.step_range(incident)}"
            terminal.paragraph(severity_and_rule(incident), about, indent=4, hang=2)
        if each.blind.keys() - blind_everywhere and each.state == "running":
            terminal.paragraph((f"blind: {', '.join(sorted(each.blind))}", "dim"), indent=4, hang=2)


def _cells(terminal: Terminal, status: RunStatus, now: float) -> tuple[str, ...]:
    percent = wording.percent_done(status)
    return (
        status.state,
        f"{status.step:,}",
        "-" if percent is None else f"{percent}%",
        "-" if status.seconds_left is None else duration(status.seconds_left),
        "-" if status.loss is None else number(status.loss),
        terminal.sparkline(status.recent_loss, 8),
        "-" if status.alive_at is None else duration(now - status.alive_at).split()[0],
    )
