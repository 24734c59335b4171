"""Opens, refines and ends a run's `stall`, from its timer and from what is known of its job."""

from msgspec.structs import replace

from watcher.engine.ledger import Entry
from watcher.engine.run import Run
from watcher.model.incident import Fault
from watcher.model.job import Failure, JobStatus
from watcher.rules import stall
from watcher.rules.stall import DIED, QUIET, SHORT_OF_TIME, STOPPED_KEYS
from watcher.rules.stall_time_limit import foresee


def judge(run: Run, job: JobStatus, now: float, *, overdue: bool) -> bool:
    """Returns whether anything changed."""
    entry, seen = run.stalled, run.seen
    launch = seen.process.launch if seen.process else None
    found = _finding(run, job, now, overdue=overdue)
    changed = False
    if entry:
        # A dying process's last words are no progress.
        last_words = seen.failure is not None and launch == run.timer.stalled_launch
        if run.timer.progress_at <= entry.opened_at or last_words:
            return _refine(run, entry, found, now)
        if found:
            run.ledger.drop(entry, "the run went on, and has stopped again", seen.step, now)
        else:
            run.ledger.report(entry.incident.key, None, now, seen.step)
        changed = True
    if found is None:
        return _foresee_time_limit(run, job, now) or changed
    run.timer.stalled_launch = launch
    _supersede(run, run.ledger.open_for(SHORT_OF_TIME), now)
    return run.ledger.report(*found, now, seen.step)


def end_all(run: Run, now: float) -> bool:
    keys = (*STOPPED_KEYS, SHORT_OF_TIME)
    return any([run.ledger.report(key, None, now, run.seen.step) for key in keys])  # noqa: C419


def _finding(run: Run, job: JobStatus, now: float, *, overdue: bool) -> tuple[str, Fault] | None:
    seen = run.seen
    never_read = run.dormant and seen.problem and not (seen.step or seen.checkpoints)
    if job.waiting or never_read:
        return None
    if job.over:
        found = stall.ended(seen, job)
    elif seen.failure and not job.restarted and (not seen.failure.vagueness or run.dormant):
        found = stall.ended(seen, JobStatus(failure=seen.failure))  # nothing could say more
    elif overdue and not job.ending:
        found = stall.overdue(seen, job, run.timer, now)
    else:
        return None
    is_table_of_scores = seen.no_loss and not run.timer.gaps
    never_trained = not (seen.checkpoints or (seen.step and not is_table_of_scores))
    return None if found[0] == QUIET and never_trained else found


def _refine(run: Run, entry: Entry, found: tuple[str, Fault] | None, now: float) -> bool:
    """Only progress ends a stall, but its cause can come to light later."""
    incident = entry.incident
    known = incident.fault = stall.with_silence(incident.fault, now - run.timer.progress_at)
    if found is None:
        return False
    key, fault = found
    if known.cause == "hung":  # that a hung process has since been ended is no news
        better = fault.cause == "hung" and bool(fault.evidence) and not known.evidence
    else:
        better = _vagueness(fault) < _vagueness(known) or (
            # A batch script can be sent SIGINT ahead of its limit.
            known.cause == "cancelled" and fault.cause in ("time_limit", "preempted")
        )
    if not better:
        return False
    if incident.key == QUIET and key != QUIET:
        _supersede(run, entry, now)
        return run.ledger.report(key, fault, now, run.seen.step)
    if key == DIED:
        entry.first_key, incident.key = entry.key, key
    incident.fault = replace(fault, severity=max(fault.severity, known.severity))
    return True


def _vagueness(fault: Fault) -> int:
    return Failure(fault.cause or "none", fault.evidence).vagueness


def _supersede(run: Run, entry: Entry | None, now: float) -> None:
    """Ends it with no recovery message, since a worse one follows."""
    if entry:
        entry.superseded = True
        run.ledger.drop(entry, "the job has stopped", run.seen.step, now)


def _foresee_time_limit(run: Run, job: JobStatus, now: float) -> bool:
    """One warning for an attempt: a forecast that wavers must not come and go."""
    entry = run.ledger.open_for(SHORT_OF_TIME)
    fault = foresee(run.seen, job.slurm, run.timer) if job.slurm else None
    if entry and (job.waiting or job.restarted):
        _supersede(run, entry, now)
        return True
    return fault is not None and run.ledger.report(SHORT_OF_TIME, fault, now, run.seen.step)
