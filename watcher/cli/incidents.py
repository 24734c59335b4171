"""`watcher incidents`: what the daemon has seen, newest first."""

import argparse
import time
from collections.abc import Mapping, Sequence

from watcher.cli.terminal import Terminal
from watcher.cli.watchers import all_runs, open_watchers
from watcher.model import strict_json
from watcher.model.status import IncidentRecord, RunStatus
from watcher.present import status_text


def run(args: argparse.Namespace) -> int:
    with open_watchers(args.config) as watchers:
        incidents: list[IncidentRecord] = []
        for watcher in watchers:  # a daemon and a `watcher run` may have seen the same one
            known = set(map(_identity, incidents))
            incidents += [
                e for e in watcher.fleet.incidents(args.limit) if _identity(e) not in known
            ]
        if len(watchers) > 1:
            incidents.sort(key=lambda each: -(each.opened_at or 0.0))
            del incidents[args.limit :]
        if args.format == "json":
            for incident in incidents:
                print(strict_json.dumps(incident))
        else:
            runs, _ = all_runs(watchers)
            print_incidents(incidents, {each.run: each for each in runs}, time.time())
    return 0


def _identity(incident: IncidentRecord) -> tuple[str, str, int, int | None]:
    return incident.run, incident.rule, incident.step, incident.end_step


def print_incidents(
    incidents: Sequence[IncidentRecord], runs: Mapping[str, RunStatus], now: float
) -> None:
    terminal = Terminal()
    for incident in incidents:
        terminal.line((incident.run, "bold"))
        terminal.incident(incident, indent=2, when=status_text.timing(incident, now))
        if incident.end_step is None and incident.run in runs:
            terminal.last_good(runs[incident.run].last_good_checkpoint, indent=4)
        terminal.line()
    still_open = sum(incident.end_step is None for incident in incidents)
    shown = f"{status_text.count(len(incidents), 'incident')} shown, {still_open:,} open"
    terminal.line(shown if incidents else "No incidents")
