"""Turns an entry of a ledger into the record that commands, the store and reports are given."""

from watcher.checkpoints import last_good
from watcher.engine.ledger import Entry
from watcher.engine.run import Run
from watcher.model.incident import Incident
from watcher.model.snapshot import Checkpoint
from watcher.model.status import IncidentRecord


def record(path: str, entry: Entry, checkpoint: Checkpoint | None = None) -> IncidentRecord:
    incident, fault = entry.incident, entry.incident.fault
    return IncidentRecord(
        run=path,
        rule=fault.rule,
        severity=fault.severity,
        step=incident.step,
        end_step=incident.end_step,
        metric=fault.metric,
        value=fault.value,
        message=fault.message,
        last_good_checkpoint=checkpoint.path if checkpoint else None,
        advice=fault.advice,
        opened_at=entry.opened_at or None,
        ended_at=entry.ended_at or None,
        actions=list(entry.actions.values()),
        cause=fault.cause,
        evidence=fault.evidence,
        normal=fault.normal,
        detail=fault.detail,
        acknowledged=entry.acknowledged,
        dismissed=entry.dismissed,
        headline=fault.headline,
        onset_step=incident.since,
    )


def run_record(run: Run, entry: Entry) -> IncidentRecord:
    return record(run.path, entry, good_before(run, entry.incident))


def good_before(run: Run, incident: Incident) -> Checkpoint | None:
    """Return the newest sound checkpoint from before the incident began."""
    return last_good.before(incident, run.resumable, run.incidents)
