"""`watcher ack`. The request is stored, so it holds whether or not the daemon is up."""

import argparse
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from watcher.checkpoints.last_good import worth_going_back
from watcher.cli.stderr import refuse
from watcher.cli.watchers import Watcher, open_watchers, run_glob, unknown_rule
from watcher.engine.ledger import Entry
from watcher.engine.routing import matches
from watcher.model.text import printable
from watcher.store.fleet import StoredFleet
from watcher.store.records import Acknowledgement


class _Subject(NamedTuple):
    """A run, or a root, filesystem or host."""

    fleet: StoredFleet
    key: str
    path: str
    name: str
    troubled: bool


def run(args: argparse.Namespace) -> int:
    with open_watchers(args.config, "writer") as watchers:
        if problem := unknown_rule(args.rule, watchers):
            return refuse(problem)
        subjects = _matching(watchers, run_glob(args.run_glob))
        if not subjects:
            return refuse(f"no run matches {args.run_glob}; `watcher status --all` lists them")
        lines = [
            line
            for subject in subjects
            if subject.troubled
            for line in _acknowledge(subject, args.rule, dismiss=args.dismiss)
        ]
    nothing = f"No open {args.rule + ' ' if args.rule else ''}incident in {args.run_glob}."
    print("\n".join(map(printable, dict.fromkeys(lines or [nothing]))))
    return 0


def _matching(watchers: Sequence[Watcher], glob: str) -> list[_Subject]:
    """Return what the glob matches. An exact path or name means that run alone."""
    subjects = []
    for fleet in (each.fleet for each in watchers):
        subjects += [_Subject(fleet, r.run, r.run, r.name, bool(r.incidents)) for r in fleet.runs()]
        hosts = fleet.host_subjects().items()
        subjects += [_Subject(fleet, key, each.path, each.path, True) for key, each in hosts]
    exact = [each for each in subjects if glob in (each.path, each.name)]
    return exact or [s for s in subjects if matches(glob, s.path) or matches(glob, s.name)]


def _acknowledge(subject: _Subject, rule: str | None, *, dismiss: bool) -> Iterator[str]:
    fleet, frees = subject.fleet, False
    for entry in _open_entries(subject):
        incident = entry.incident
        what = f"{incident.fault.rule} in {subject.name}"
        if rule not in (None, incident.fault.rule):
            continue
        if entry.dismissed and not (dismiss or rule):
            yield f"Still dismissed: {what}. To undo that, add --rule {incident.fault.rule}."
            continue
        fleet.store.add_acknowledgement(
            Acknowledgement(run=subject.key, incident=entry.id, dismiss=dismiss, at=time.time())
        )
        frees |= dismiss != entry.dismissed and worth_going_back(incident)
        yield f"Dismissed {what} as a false alarm." if dismiss else f"Acknowledged {what}."
    if frees and (freed := fleet.run(subject.key)):
        good = freed.last_good()
        yield f"Last good checkpoint of {subject.name}: {good.path if good else 'none on disk'}"


def _open_entries(subject: _Subject) -> list[Entry]:
    owner = subject.fleet.run(subject.key) or subject.fleet.host_subjects().get(subject.key)
    return owner.ledger.open_entries() if owner else []
