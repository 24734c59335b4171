"""Knows a run again under another path, so that nothing is said or done twice."""

from watcher.engine.run import Run
from watcher.model.observation import Observation
from watcher.store.records import KnownIncident


def continues(run: Run, found: Observation) -> bool:
    """Inodes are reused, so the contents must agree too. The run may have moved on meanwhile."""
    seen = run.seen
    if seen.process and found.process:
        return seen.process.launch == found.process.launch
    if found.step < seen.step:
        return False
    saves = {(each.step, each.written_at) for each in seen.checkpoints}
    if any((each.step, each.written_at) in saves for each in found.checkpoints):
        return True
    if found.step == seen.step:  # a rerun with the same seed has the same rows, but later
        return seen.progress_at == found.progress_at
    losses = run.findings().curves.named.get("loss")
    rows = (*found.rows, *found.live_rows)
    return losses is not None and any((row.step, row.loss) == losses.overview[0] for row in rows)


def known_incidents(run: Run) -> list[KnownIncident]:
    return [
        KnownIncident(
            id=entry.id, key=entry.incident.key, step=entry.incident.step, ended=entry.done
        )
        for entry in run.ledger.entries
        if entry.from_rows and not entry.dropped
    ]
