"""Going on after stored state was lost, without losing an alert or repeating a command."""

from collections.abc import Sequence

from watcher.engine.actions import triggers
from watcher.engine.ledger import Ledger
from watcher.engine.routing import LOG, Audience
from watcher.engine.run import Run
from watcher.model.incident import Fault, Severity
from watcher.model.status import IncidentRecord, RunStatus
from watcher.rules import stall
from watcher.settings import Watch
from watcher.store.records import DaemonState, HostSubject, KnownIncident, RunRecord

_RECENT = 3 * 86400.0

History = Sequence[tuple[list[str], IncidentRecord | None]]  # each key, split; None: undecodable


def run_record(path: str, history: History, status: RunStatus | None) -> RunRecord:
    """The run is read as if for the first time, and these incidents are then not news."""
    known = [
        KnownIncident(
            id=int(parts[1]),
            key=parts[2],
            step=record.step if record else None,
            ended=record is not None and record.end_step is not None,
        )
        for parts, record in history
        if len(parts) == 3 and parts[0] == path
    ]
    run = Run(
        path=path,
        name="",
        ledger=Ledger(next_id=max((each.id for each in known), default=0) + 1),
        finish_told=status is None or status.state in ("finished", "stopped early"),
    )
    return RunRecord(run=run, watch="", found_as=path, known=known)


def mark_known_incidents(record: RunRecord, audience: Audience, now: float) -> None:
    """Count the incidents that a stand-in knows of as told and acted on."""
    for entry in record.run.ledger.entries:
        incident, fault = entry.incident, entry.incident.fault
        # The history has a death under the key of the stall as which it began.
        keys = (stall.DIED, stall.RULE.name) if incident.key == stall.DIED else (incident.key,)
        for known in reversed(record.known):
            if known.key in keys and known.step in (incident.step, None):
                record.known.remove(known)
                entry.first_key = known.key
                entry.id, entry.done = known.id, known.ended and not incident.is_open
                told = [each.name for each in audience.wanting(fault.rule, fault.severity)]
                entry.told = dict.fromkeys(told, (fault.rule, fault.severity))
                entry.told_at, entry.routed, entry.acted_as = now, fault.severity, triggers(fault)
                break


def wake_after_loss(run: Run, now: float) -> None:
    """A recent run is not old news when the whole state was lost: its alert may have waited."""
    critical = any(
        e.incident.fault.severity is Severity.CRITICAL for e in run.ledger.open_entries()
    )
    if now - run.timer.alive_at < _RECENT and (critical or not run.ended):
        run.dormant, run.finish_told = False, run.ended


def skip_commands(run: Run, watch: Watch) -> None:
    """After such a loss a message may come twice, but a command may not."""
    for entry in run.ledger.open_entries():
        fault = entry.incident.fault
        entry.acted_as = triggers(fault)
        if any(fault.rule in command.rules for command in watch.command):
            entry.actions["command"] = "Ran no command: it may have run before the state was lost."


def unconfirmed_commands(records: Sequence[RunRecord]) -> list[str]:
    """Format 1 kept its queue in memory, and called a command started while it still waited."""
    unconfirmed = [
        (record.run.path, entry, name, text)
        for record in records
        for entry in record.run.ledger.open_entries()
        for name, text in entry.actions.items()
        if text.startswith("Started the command")
    ]
    for _, entry, name, _ in unconfirmed:
        entry.actions[name] = "The command may not have run: watcher was stopped for an upgrade."
    return sorted({path for path, *_ in unconfirmed})


def daemon_state(history: History, destinations: Sequence[str]) -> DaemonState:
    """A host incident's key is its subject's key, two numbers, and the subject's key again."""
    state = DaemonState()
    for parts, record in history:
        if len(parts) > 3 and record and record.end_step is None:
            half = len(parts) // 2 - 1
            key, since, id_ = "\0".join(parts[:half]), float(parts[half]), int(parts[half + 1])
            fault = Fault(rule=record.rule, severity=record.severity, message=record.message)
            ledger = Ledger(next_id=id_)
            ledger.report(key, fault, since)
            (entry,) = ledger.entries
            entry.told = dict.fromkeys([LOG.name, *destinations], (fault.rule, fault.severity))
            entry.told_at, entry.routed = since, fault.severity
            state.host_subjects[key] = HostSubject(record.run, since, ledger=ledger)
            if key.startswith("root "):  # or it would pass for a root that was never there
                state.roots.setdefault(parts[0].removeprefix("root "), {})[record.run] = 0
    return state
