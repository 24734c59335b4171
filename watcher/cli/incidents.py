"""`watcher incidents`: what the daemon has seen, newest first."""

import argparse
import time
from collections.abc import Sequence

from watcher.cli.terminal import Terminal, severity_and_rule
from watcher.config.load import load_config
from watcher.model import strict_json
from watcher.model.status import IncidentRecord
from watcher.store.store import Store
from watcher.web import wording


def run(args: argparse.Namespace) -> int:
    with Store(load_config(args.config, secrets=False).state_dir, role="reader") as fleet:
        incidents = fleet.incidents(args.limit)
    if args.format == "json":
        for incident in incidents:
            print(strict_json.dumps(incident))
    else:
        print_incidents(incidents, time.time())
    return 0


def print_incidents(incidents: Sequence[IncidentRecord], now: float) -> None:
    terminal = Terminal()
    for incident in incidents:
        terminal.line((incident.run, "bold"))
        terminal.paragraph(severity_and_rule(incident), " ", wording.step_range(incident), indent=2)
        if incident.opened_at is not None:
            terminal.paragraph((wording.timing(incident, now), "dim"), indent=4)
        terminal.incident_body(incident, indent=4)
        terminal.line()
    still_open = sum(incident.end_step is None for incident in incidents)
    shown = f"{wording.count(len(incidents), 'incident')} shown, {still_open:,} open"
    terminal.line(shown if incidents else "No incidents")
