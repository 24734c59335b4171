"""Decides which actions a run calls for. A decision is noted, and so is made only once."""

import hashlib
import os
from functools import partial

from watcher.engine import keeping
from watcher.engine.ledger import Entry
from watcher.engine.records import run_record
from watcher.engine.run import ActionState, Run
from watcher.model.action import Action, Keep, Outcome, Release, RunCommand, Stop
from watcher.model.incident import ACTION, KEEP_LAST_GOOD, Fault, Severity
from watcher.model.status import IncidentRecord
from watcher.model.text import printable
from watcher.rules import catalog, finished, stall
from watcher.settings import Command, Watch


def decide(run: Run, watch: Watch, state: ActionState, now: float) -> list[Action]:
    """Return the actions that are due, and note in each incident what is done about it."""
    actions = keeping.decide(run, watch, _actionable(run), now)
    for entry in [] if run.dormant else _actionable(run):
        if entry.superseded and entry.incident.fault.rule == stall.RULE.name:
            continue  # a command that resubmits would start a second job beside the restart
        rule, present = entry.incident.fault.rule, triggers(entry.incident.fault)
        stops = rule in watch.stop or (entry.stops_training and run.seen.process)
        if stops and "stop" not in entry.actions and not run.ended:
            actions += _stop(run, watch, entry)
        for number, command in enumerate(watch.command):
            wanted = _triggers_of(command)
            if wanted.intersection(present) and wanted.isdisjoint(entry.acted_as):
                name, incident = f"command {number} for {rule}", run_record(run, entry)
                entry.actions[name], due = _command(command, watch, state, incident, entry.id, name)
                actions += due
        entry.acted_as += [each for each in present if each not in entry.acted_as]
    return actions


def on_finish(run: Run, watch: Watch, state: ActionState) -> tuple[list[str], list[Action]]:
    """Return what the notice of a finish should say of its commands, and the commands."""
    good = run.last_good()
    finish = IncidentRecord(
        run=run.path,
        rule=finished.RULE.name,
        severity=Severity.INFO,
        step=run.seen.step,
        end_step=run.seen.step,
        metric=None,
        value=None,
        message=f"Training ended at step {run.seen.step}.",
        last_good_checkpoint=good.path if good else None,
    )
    decided = [
        _command(command, watch, state, finish, None, "command")
        for command in watch.command
        if finish.rule in command.rules
    ]
    return [text for text, _ in decided], [action for _, due in decided for action in due]


def note(run: Run, outcome: Outcome) -> Fault | None:
    """Record how an action went, and return its failure if that needs a message of its own."""
    warning = partial(Fault, severity=Severity.WARNING)
    if isinstance(outcome.action, Keep | Release):
        text = keeping.note(run, outcome)
        headline = f"{KEEP_LAST_GOOD}, the last good checkpoint is not kept"
        return warning(rule=KEEP_LAST_GOOD, headline=headline, message=text) if text else None
    for entry in run.ledger.entries:
        if entry.id == outcome.action.entry:
            entry.actions[outcome.action.name] = outcome.text
    failed = warning(rule=ACTION, headline="action failed", message=outcome.text)
    return failed if outcome.failed else None


def triggers(fault: Fault) -> list[str]:
    """List what a command can be set to run on. A cause counts apart, since it may show later."""
    if fault.rule == stall.RULE.name:
        return [fault.rule, f"{fault.rule} {fault.cause or 'none'}"]
    return [fault.rule]


def _triggers_of(command: Command) -> set[str]:
    rules, name = set(command.rules), stall.RULE.name
    if command.causes is None or name not in rules:
        return rules
    return rules - {name} | {f"{name} {cause}" for cause in command.causes}


def fingerprint(command: Command) -> str:
    return _digest("\0".join(command.run))


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]


def _actionable(run: Run) -> list[Entry]:
    entries = run.ledger.open_entries()
    return [e for e in entries if catalog.starts_actions(e.incident) and not e.dismissed]


def _command(
    command: Command,
    watch: Watch,
    state: ActionState,
    incident: IncidentRecord,
    entry: int | None,
    name: str,
) -> tuple[str, list[Action]]:
    program, key = printable(os.path.basename(command.run[0])), fingerprint(command)
    attempt = state.attempts.get(key, 0) + 1
    if command.max_attempts is not None and attempt > command.max_attempts:
        limit = f"`max_attempts` ({command.max_attempts})"
        return f"Did not run the command {program}: this run has used up its {limit}.", []
    state.attempts[key] = attempt
    action = RunCommand(
        run=incident.run,
        watch=watch.path,
        entry=entry,
        name=name,
        command=key,
        incident=incident,
        incident_id=f"{_digest(incident.run)}-{entry or f'end{attempt}'}",
        attempt=attempt,
    )
    of_limit = f", attempt {attempt} of {command.max_attempts}" if command.max_attempts else ""
    return f"Queued the command {program}{of_limit}.", [action]


def _stop(run: Run, watch: Watch, entry: Entry) -> list[Action]:
    process, rule = run.seen.process, entry.incident.fault.rule
    if process is None:
        entry.actions["stop"] = "Could not stop the run: it does not use WatcherCallback."
        return []
    entry.actions["stop"] = "Asked the run to stop."
    return [
        Stop(
            run=run.path,
            watch=watch.path,
            entry=entry.id,
            name="stop",
            process=process,
            reason=rule,
        )
    ]
