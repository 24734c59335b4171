"""Why a run ended, or a job's log did, with no daemon."""

import os
import time
from collections import deque
from contextlib import suppress

from msgspec.structs import replace

from watcher.config.watch_paths import watch_for
from watcher.engine.run import Run
from watcher.files.errors import Unreadable
from watcher.history.run_reader import read_in_portions
from watcher.jobs.evidence import Evidence
from watcher.jobs.output.follower import OutputFollower
from watcher.jobs.output.logs import LogFinder
from watcher.jobs.probes import slurm
from watcher.jobs.probes.host import Probes
from watcher.jobs.probes.slurm_match import match
from watcher.jobs.probes.trainers import trainers_of
from watcher.model.incident import Fault
from watcher.model.job import Failure, JobStatus
from watcher.model.observation import Observation
from watcher.offline.judging import SeveralRuns, one_run, watch_of
from watcher.rules import stall
from watcher.settings import RunLayout, Settings, Watch

# A stack is written after a few slow steps' time; these can take far longer and still be well.
_SLOW_WORK = ("saving", "compiling", "evaluating")
_LEAST_HANG_SECONDS = 5.0


class OnlyLogs(Unreadable):
    """The folder holds a job's output, but no run."""


def failure_of(run: Run, layout: RunLayout) -> Failure | None:
    """By the files alone. `None` for a run that has finished, or shows no failure."""
    if run.ended or not os.path.isdir(run.path):
        return None
    evidence = Evidence(run=run.path, seen=run.seen, output=OutputFollower())
    failure = _weigh(evidence, layout).failure
    return failure if failure and failure.cause != "none" else None


def run_at(path: str, settings: Settings | None) -> tuple[Run, Watch]:
    """How the run stands, without judging its rows or its weights. Raises Unreadable."""
    try:
        files = one_run(path, settings)
    except Unreadable as error:
        if not isinstance(error, SeveralRuns) and logs_in(path, settings):
            raise OnlyLogs(str(error)) from None
        raise
    ((found, _),) = deque(read_in_portions(files, None, at_rest=True), maxlen=1)
    run = Run(path=files.run, name=os.path.basename(files.run), seen=found)
    run.timer.learn_pace(Observation(), found, found.checkpoints, None, 0.0)
    return run, watch_of(files, settings)


def explain(run: Run, watch: Watch) -> tuple[JobStatus, Fault | None]:
    """By the files, this host's processes and Slurm. The fault is what the daemon would say."""
    seen = run.seen
    evidence = Evidence(run=run.path, seen=seen, output=OutputFollower())
    if run.ended:  # what follows training, such as the last save, can still fail
        job = _weigh(evidence, watch.layout)
        failed = job.failure and job.failure.certain and job.failure.cause != "none"
        return job, stall.ended(seen, job)[1] if failed else None
    job = _weigh(evidence, watch.layout, _probe(evidence))
    if job.waiting:
        return job, None
    if job.over or (job.failure and not job.alive):
        return job, stall.ended(seen, job)[1]
    now = time.time()
    written_at = [seen.activity_at or 0.0, *(each.written_at for each in evidence.output.logs)]
    timer = replace(run.timer, progress_at=seen.progress_at or now, activity_at=max(written_at))
    overdue = timer.overdue(stall.RULE.of(watch.rules), now) > 0
    if job.alive and (overdue or _is_stuck(job, seen, now)):
        return job, stall.overdue(seen, job, timer, now)[1]
    return job, None


def logs_in(folder: str, settings: Settings | None) -> list[str]:
    """For a job that ended before it had saved anything."""
    folder = os.path.realpath(folder)
    watch = watch_for(folder, settings.watch) if settings else None
    return LogFinder().find(folder, watch.layout.job_logs if watch else ())


def _probe(evidence: Evidence) -> list[str]:
    """Fills in the process and the Slurm job, and returns the logs that they name."""
    run, seen, probes = evidence.run, evidence.seen, Probes()
    trainers = [] if seen.process else trainers_of([run])[run]
    evidence.alive = probes.is_alive(seen.process) if seen.process else bool(trainers) or None
    if slurm.is_installed():
        with suppress(slurm.SlurmError, OSError):
            owner = os.stat(run).st_uid
            queue = slurm.Slurm().ask([owner], [] if seen.process else [owner])
            hint = next((each.slurm_job for each in trainers), None)
            evidence.slurm, evidence.slurm_answers = match(run, owner, seen, queue, hint), True
    logs = [path for each in trainers for path in each.outputs]
    return [*logs, *(evidence.slurm.logs if evidence.slurm else ())]


def _weigh(evidence: Evidence, layout: RunLayout, logs: list[str] | None = None) -> JobStatus:
    process, job = evidence.seen.process, evidence.slurm
    job_id = job.id if job else process.slurm_job if process else None
    own = [process.output] if process and process.output else []
    found = LogFinder().find(evidence.run, layout.job_logs, job_id)
    evidence.output.look([*own, *(logs or []), *found], at_once=True)
    return evidence.weigh()


def _is_stuck(job: JobStatus, seen: Observation, now: float) -> bool:
    if not job.stuck_in or not seen.step or any(each in job.stuck_in for each in _SLOW_WORK):
        return False
    return now - (seen.progress_at or now) >= _LEAST_HANG_SECONDS
