"""Opens, refines and ends a run's `stall`, from its timer and from what is known of its job."""

from msgspec.structs import replace

from watcher.engine.ledger import Entry
from watcher.engine.run import Run
from watcher.jobs.state import JobEvidence, job_state
from watcher.model.incident import Fault
from watcher.model.job import Failure, JobState
from watcher.rules import stall
from watcher.rules.stall import DIED, FAILED_AFTER, QUIET, SHORT_OF_TIME, STOPPED_KEYS
from watcher.rules.stall_time_limit import foresee
from watcher.rules.stall_timer import LONG_DEAD


def judge(run: Run, job: JobState, now: float, *, overdue: bool) -> bool:
    """Open, refine or end the run's stall, and return whether anything changed."""
    if run.ended:
        return _judge_after_training(run, job, now)
    changed = run.ledger.report(FAILED_AFTER, None, now, run.seen.step)
    return _judge_training(run, job, now, overdue=overdue) or changed


def _judge_after_training(run: Run, job: JobState, now: float) -> bool:
    changed = _end(run, (*STOPPED_KEYS, SHORT_OF_TIME), now)
    if job.over:
        found = stall.ended(run.seen, job)
        is_new = run.ledger.report(FAILED_AFTER, found and found[1], now, run.seen.step)
        if is_new and found and run.dormant and now - run.seen.last_write < LONG_DEAD:
            run.dormant, run.ledger.finish_told = False, True  # news, though the finish is not
        changed |= is_new
    return changed


def _judge_training(run: Run, job: JobState, now: float, *, overdue: bool) -> bool:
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
    """End every incident of the rule, which has been turned off."""
    return _end(run, (*STOPPED_KEYS, FAILED_AFTER, SHORT_OF_TIME), now)


def _end(run: Run, keys: tuple[str, ...], now: float) -> bool:
    return any([run.ledger.report(key, None, now, run.seen.step) for key in keys])  # noqa: C419


def _finding(run: Run, job: JobState, now: float, *, overdue: bool) -> tuple[str, Fault] | None:
    """Return the incident key and the fault that the run's job calls for now."""
    seen = run.seen
    never_read = run.dormant and seen.problem and not (seen.step or seen.checkpoints)
    if job.waiting or never_read:
        return None
    # The callback's record of a first cause need not wait for the next look at the job.
    is_conclusive = seen.failure is not None and (not seen.failure.vagueness or run.dormant)
    if is_conclusive and job.state == "unknown" and not job.restarted:
        job = job_state(JobEvidence(seen=seen))
    if job.over:
        found = stall.ended(seen, job)
    elif overdue and job.state != "ending":
        found = stall.overdue(seen, job, run.timer, now)
    else:
        return None
    is_table_of_scores = seen.no_loss and not run.timer.gaps
    never_trained = not (seen.checkpoints or (seen.step and not is_table_of_scores))
    return None if found and found[0] == QUIET and never_trained else found


def _refine(run: Run, entry: Entry, found: tuple[str, Fault] | None, now: float) -> bool:
    """Give an open stall a cause that has come to light since. Only progress ends it."""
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
    """End an incident with no recovery message, since a worse one follows."""
    if entry:
        entry.superseded = True
        run.ledger.drop(entry, "the job has stopped", run.seen.step, now)


def _foresee_time_limit(run: Run, job: JobState, now: float) -> bool:
    """Warn of the time limit once for an attempt, so that a forecast cannot come and go."""
    entry = run.ledger.open_for(SHORT_OF_TIME)
    fault = foresee(run.seen, job.slurm, run.timer) if job.slurm else None
    if entry and (job.waiting or job.restarted):
        _supersede(run, entry, now)
        return True
    return fault is not None and run.ledger.report(SHORT_OF_TIME, fault, now, run.seen.step)
