"""An upgrade, or a new `logs` setting, brings logs to light that were there before."""

from watcher.engine.run import Run
from watcher.model.observation import Observation
from watcher.settings import Rules


def are_newly_read(known: Run | None, found: Observation, reading_since: float) -> bool:
    """Not for a run that was under watch and thought to be alive: what it did since is news."""
    if not found.general_log or (found.progress_at or 0.0) >= reading_since:
        return False
    if known:
        return not known.seen.general_log and (known.dormant or known.stalled is not None)
    return found.other_trainer or not found.checkpoints


def keep_quiet(run: Run, rules: Rules, now: float) -> None:
    """Only the open faults of a run that may still be training are anybody's news."""
    run.dormant = run.ended or run.overdue(rules, now) > 0
    for entry in run.ledger.entries:
        entry.done = entry.done or not (entry.incident.is_open or entry.told)
