"""Rebuilds stored records that no longer decode, so that no alert is lost and none repeated."""

from collections.abc import Sequence

from watcher.engine.ledger import KnownIncident, Ledger
from watcher.engine.routing import LOG
from watcher.engine.run import Run
from watcher.model.incident import Fault
from watcher.model.status import IncidentRecord, RunStatus
from watcher.store.records import DaemonState, HostSubject, RunRecord

PastIncidents = Sequence[
    tuple[list[str], IncidentRecord | None]
]  # each key, split; None: undecodable


def run_record(path: str, history: PastIncidents, status: RunStatus | None) -> RunRecord:
    """Rebuild a run's record. The run is read as if for the first time, but repeats no incident."""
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
    ledger = Ledger(
        next_id=max((each.id for each in known), default=0) + 1,
        finish_told=status is None or status.state in ("finished", "stopped early"),
        known=known,
    )
    return RunRecord(run=Run(path=path, name="", ledger=ledger), watch="", found_as=path)


def daemon_state(history: PastIncidents, destinations: Sequence[str]) -> DaemonState:
    """Rebuild the open incidents of the host, roots and disks from the incident history.

    Such an incident's key is its subject's key, two numbers, and the subject's key again.
    """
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
