"""What the passing of time does to a run. `check` has no clock, so it never comes here."""

from watcher.engine import stalls
from watcher.engine.run import Run
from watcher.model.incident import Fault
from watcher.model.job import JobStatus
from watcher.model.observation import Ending
from watcher.rules import stall, unreadable
from watcher.rules.stall_timer import ABANDONED, LONG_DEAD
from watcher.settings import Rules


def tick(
    run: Run,
    rules: Rules,
    now: float,
    *,
    looked_at: float | None = None,
    process_alive: bool | None = None,
    job: JobStatus | None = None,
) -> bool:
    """Returns whether anything changed.

    Silence counts only up to `looked_at`, when a sweep last made sure of it. Without that, a stall
    can end but not begin. `job`, which that sweep found, takes the place of `process_alive`.
    """
    if job:
        run.timer.follow_job(job, now, stalled=run.stalled is not None)
    overdue = run.overdue(rules, looked_at or run.timer.progress_at)
    was_abandoned = run.abandoned
    if looked_at:
        run.abandoned = overdue > ABANDONED

    known = run.job
    job = _present_job(run, job, process_alive)
    changed = (job.slurm, job.waiting) != (known.slurm, known.waiting)
    if run.ended or not stall.RULE.of(rules).enabled:
        changed |= stalls.end_all(run, now)
    else:
        changed |= stalls.judge(run, job, now, overdue=overdue > 0)
    bad_file = _bad_file(run, rules, now)
    changed |= run.ledger.report(unreadable.RULE.name, bad_file, now, run.seen.step)
    return changed or run.abandoned != was_abandoned


def _present_job(run: Run, job: JobStatus | None, process_alive: bool | None) -> JobStatus:
    seen = run.seen
    if job:
        run.job = JobStatus(
            as_of=job.as_of, slurm=job.slurm, waiting=job.waiting, restarted=job.restarted
        )
        if job.as_of == seen.progress_at:
            return job
    elif seen.process and process_alive is not None:
        over = not process_alive and seen.ending is not Ending.INTERRUPTED
        return JobStatus(over=over, alive=process_alive, failure=seen.failure)
    if run.job.as_of != seen.progress_at:
        run.job = JobStatus(as_of=seen.progress_at, slurm=run.job.slurm)
    return run.job


def first_seen(
    run: Run, rules: Rules, watching_since: float, now: float, process_alive: bool | None
) -> None:
    """On first sight: what was over before watching began is nobody's news."""
    if run.timer.alive_at >= watching_since:
        return
    stopped = run.seen.failure is not None or run.seen.ending is Ending.INTERRUPTED
    gone = process_alive is False or stopped
    long_dead = not process_alive and run.overdue(rules, now) > LONG_DEAD
    run.dormant = run.ended or gone or long_dead
    if run.dormant:
        run.problem_since = None
    for entry in run.ledger.entries:
        entry.done = not entry.incident.is_open


def shift(run: Run, seconds: float) -> None:
    """The clock jumped or the machine slept: that time does not count against the run."""
    run.timer.shift(seconds)
    if run.problem_since is not None:
        run.problem_since += seconds
    run.ledger.shift(seconds)


def discount_outage(run: Run, seconds: float, now: float) -> None:
    """The run's storage was away for so long. That time does not count towards a new stall."""
    if not run.stalled:
        run.timer.discount(seconds, now)


def _bad_file(run: Run, rules: Rules, now: float) -> Fault | None:
    seen, settings = run.seen, unreadable.RULE.of(rules)
    if not (settings.enabled and seen.problem and run.problem_since is not None):
        return None
    since = max(run.problem_since, run.timer.activity_at) if seen.saving else run.problem_since
    waiting = now - since < unreadable.patience(settings, saving=seen.saving)
    if waiting and not run.ledger.open_for(unreadable.RULE.name):
        return None
    return unreadable.bad_file(seen.problem, saving=seen.saving)
