"""`watcher status`: what needs attention, what is running, and the health of the daemon."""

import argparse
import gc
import time
from collections.abc import Collection, Sequence

from msgspec import structs

from watcher.cli.run_table import RunTable
from watcher.cli.terminal import STYLES, Terminal, severity_and_rule
from watcher.cli.watchers import all_runs, open_watchers
from watcher.display import ranking, wording
from watcher.display.runs_json import runs_json
from watcher.model import strict_json
from watcher.model.status import Group, Health, RunStatus, Silence

_SHOWN: dict[Group, int] = {"attention": 20, "running": 40, "rest": 5}  # without --all
_HOW_TO_ACK = "`watcher ack RUN` takes a run off this list; add --dismiss for a false alarm."


def run(args: argparse.Namespace) -> int:
    now = time.time()
    gc.disable()  # statuses make no cycles, and there may be very many
    with open_watchers(args.config) as watchers:
        # That a `watcher run` has ended is worth a line only if nothing else is watching.
        healths = [
            (each.command, health)
            for each in watchers
            if (health := each.fleet.health()).running or not each.command or each is watchers[0]
        ]
        silences = [silence for each in watchers for silence in each.fleet.silences(now)]
        runs, unwatched = all_runs(watchers)
    gc.enable()
    if args.format == "json":
        health = _worst(healths)
        daemon = strict_json.dumps({"ok": health.ok, **structs.asdict(health)})
        listed, muted = runs_json(ranking.ranked(runs, now)), strict_json.dumps(silences)
        print(f'{{"daemon": {daemon}, "runs": {listed}, "silences": {muted}}}')
    else:
        print_status(
            healths,
            runs,
            silences,
            now,
            unwatched=unwatched,
            everything=args.all,
        )
    return 0


def print_status(
    healths: Sequence[tuple[str, Health]],
    runs: Sequence[RunStatus],
    silences: Sequence[Silence],
    now: float,
    *,
    unwatched: Collection[str] = (),
    everything: bool = False,
) -> None:
    terminal = Terminal()
    for label, health in healths:
        _print_health(terminal, label, health, now)
    groups = ranking.grouped(runs, now)
    shown = groups if everything else {g: each[: _SHOWN[g]] for g, each in groups.items()}
    if not everything:
        shown["rest"] = [r for r in shown["rest"] if now - (r.alive_at or now) < ranking.RECENT]
    listed = [each for members in shown.values() for each in members]
    table = RunTable(terminal, listed, silences, unwatched, now)
    for group, members in shown.items():
        hidden = groups[group][len(members) :]
        if groups[group]:
            terminal.line()
            terminal.line((f"{wording.HEADINGS[group]} ({len(groups[group]):,})", "bold"))
        table.print(members, in_full=group == "attention")
        if hidden:
            more = f"{'and ' if members else ''}{wording.states(hidden)}; --all lists them"
            terminal.paragraph((more, "dim"), indent=2)
        if members and group == "attention":
            terminal.paragraph((_HOW_TO_ACK, "dim"), indent=2)
    if silences:
        terminal.line()
        terminal.line(("Silences", "bold"))
    for silence in silences:
        terminal.paragraph(f"{silence.id}: {wording.muting(silence, now)}", indent=2, hang=2)
    terminal.blind_spots([each for each in runs if each.state == "running"], "live run")
    terminal.line()
    total = f". {wording.count(len(runs), 'run')}: {wording.states(runs)}" if runs else ""
    if runs:
        terminal.paragraph((wording.verdict(groups, _worst(healths)), "bold"), total)
    else:
        terminal.line("No runs found yet")


def _worst(healths: Sequence[tuple[str, Health]]) -> Health:
    return min((health for _, health in healths), key=lambda each: (each.ok, not each.incidents))


def _print_health(terminal: Terminal, label: str, health: Health, now: float) -> None:
    mark = terminal.mark("good" if health.ok else "critical")
    which = (f" ({label})" if label else "", "dim")
    terminal.paragraph(mark, wording.daemon(health, now), which, hang=2)
    for problem in health.problems:
        terminal.paragraph((problem, STYLES["critical"]), indent=2, hang=2)
    for absence in wording.absences(health):
        terminal.paragraph((absence, STYLES["warning"]), indent=2, hang=2)
    for incident in health.incidents:
        seen = f" ({handled})" if (handled := wording.handling(incident)) else ""
        about = f"{seen} {incident.run}: {incident.message}"
        terminal.paragraph(severity_and_rule(incident), about, indent=2, hang=2)
    if health.running and not health.destinations:
        terminal.paragraph((wording.NO_DESTINATION, STYLES["warning"]), indent=2)
    for destination in health.destinations:
        style = "dim" if destination.failing_since is None else STYLES["critical"]
        state = wording.delivery(destination, now)
        terminal.paragraph(f"{destination.name}: ", (state, style), indent=2, hang=2)
