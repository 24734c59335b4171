"""Why a run ended, or a job's log did, with no daemon."""

import os
import time

from msgspec.structs import replace

from watcher.config.watch_paths import watch_for
from watcher.engine.run import Run
from watcher.files.errors import Unreadable
from watcher.history.read import read
from watcher.jobs.evidence import in_files, on_this_host
from watcher.jobs.output.logs import LogFinder
from watcher.jobs.state import job_state
from watcher.model.incident import Fault
from watcher.model.job import Failure, JobState
from watcher.model.observation import Observation
from watcher.offline.judging import SeveralRuns, one_run, watch_of
from watcher.rules import stall
from watcher.settings import RunLayout, Settings, Watch

_LEAST_HANG_SECONDS = 5.0


class OnlyLogs(Unreadable):
    """The folder holds a job's output, but no run."""


def failure_of(run: Run, layout: RunLayout) -> Failure | None:
    """By the files alone. `None` for a run that has finished, or shows no failure."""
    if run.ended or not os.path.isdir(run.path):
        return None
    failure = job_state(in_files(run.path, run.seen, layout.job_logs, time.time())).failure
    return failure if failure and failure.cause != "none" else None


def run_at(path: str, settings: Settings | None) -> tuple[Run, Watch]:
    """How the run stands, without judging its rows or its weights. Raises Unreadable."""
    try:
        files = one_run(path, settings)
    except Unreadable as error:
        if not isinstance(error, SeveralRuns) and logs_in(path, settings):
            raise OnlyLogs(str(error)) from None
        raise
    found = read(files, watch_of(files, settings), at_rest=True)
    run = Run(path=files.run, name=os.path.basename(files.run), seen=found)
    run.timer.learn_pace(Observation(), found, found.checkpoints, None, [])
    return run, watch_of(files, settings)


def explain(run: Run, watch: Watch) -> tuple[JobState, Fault | None]:
    """By the files, this host's processes and Slurm. The fault is what the daemon would say."""
    seen, now = run.seen, time.time()
    evidence = on_this_host(run.path, seen, watch.layout.job_logs, now)
    job = job_state(evidence)
    if job.over or (job.failure and job.state == "unknown"):
        found = stall.ended(seen, job)
        return job, found and found[1]
    written_at = [seen.activity_at or 0.0, *(each.written_at for each in evidence.output)]
    timer = replace(run.timer, progress_at=seen.progress_at or now, activity_at=max(written_at))
    overdue = timer.overdue(stall.RULE.of(watch.rules), now) > 0
    if job.state == "alive" and (overdue or _is_stuck(job, seen, now)):
        return job, stall.overdue(seen, job, timer, now)[1]
    return job, None


def logs_in(folder: str, settings: Settings | None) -> list[str]:
    """For a job that ended before it had saved anything."""
    folder = os.path.realpath(folder)
    watch = watch_for(folder, settings.watch) if settings else None
    return LogFinder().find(folder, watch.layout.job_logs if watch else ())


def _is_stuck(job: JobState, seen: Observation, now: float) -> bool:
    if not job.stuck or not seen.step or job.stuck.slow_work:
        return False
    return now - (seen.progress_at or now) >= _LEAST_HANG_SECONDS
