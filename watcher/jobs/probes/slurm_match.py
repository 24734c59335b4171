"""Which Slurm job trains a run. Slurm knows nothing of `output_dir`, so a doubt is a refusal."""

import os
import re
from enum import IntEnum

from watcher.jobs.probes.slurm import Queue
from watcher.model.job import SlurmJob
from watcher.model.paths import is_under
from watcher.model.snapshot import Snapshot

_GRACE_SECONDS = 45.0  # a job that Slurm has ended can still save
_SKEW_SECONDS = 3.0
_WORD = re.compile(r"""[^\s'"=;,()]+""")
_OUTPUT_DIR = re.compile(r"""^[^#\n]*output[_-]dir[ =]+['"]?([^\s'"\\]+)""", re.MULTILINE)
_TRAINS = re.compile(
    r"python|torchrun|accelerate|deepspeed|llamafactory|swift|axolotl|train|\.py\b"
)


class _Link(IntEnum):
    NONE = 0
    FOLDER = 1  # the run lies in the job's working folder
    NAME = 2
    PATH = 3


def match(
    run: str, owner: int, seen: Snapshot, queue: Queue, hint: str | None = None
) -> SlurmJob | None:
    """Find the run's job. `hint` is the job id of a process that is known to train the run."""
    at = seen.progress_at or 0.0
    if seen.process and seen.process.ranks:
        job = queue.jobs.get(seen.process.slurm_job or "")
        # Another cluster that shares the storage can have a job with the same id.
        return job if job and (job.restarts or was_running(job, at)) else None
    if hint in queue.jobs:
        return queue.jobs[hint]
    jobs = [job for job in queue.jobs.values() if job.owner == owner and was_running(job, at)]
    links = {job.id: _link(run, seen, job, queue.scripts.get(job.id, "")) for job in jobs}
    best = max(links.values(), default=_Link.NONE)
    if best is _Link.NONE or (best < _Link.PATH and not queue.unread.isdisjoint(links)):
        return None
    linked = [job for job in jobs if links[job.id] is best]
    if best > _Link.FOLDER:  # a job that has just handed over to the next
        linked = [job for job in linked if not job.ends_at or job.ends_at >= at] or linked
    return linked[0] if len(linked) == 1 else None


def was_running(job: SlurmJob, at: float) -> bool:
    if job.started_at is None:
        return job.restarts > 0
    began = job.restarts > 0 or job.started_at <= at + _SKEW_SECONDS
    slack = _SKEW_SECONDS if job.state in ("FAILED", "COMPLETED", "") else _GRACE_SECONDS
    return began and (job.state == "RUNNING" or at <= (job.ends_at or at) + slack)


def _link(run: str, seen: Snapshot, job: SlurmJob, script: str) -> _Link:
    name = os.path.basename(run)
    script = re.sub(r"(?m)^\s*#(?!SBATCH).*$", "", script)
    words = [word for word in _WORD.findall(script) if name in word.split("/")]
    logs = [os.path.dirname(each) for each in job.logs if name in each]
    places = [os.path.realpath(os.path.join(job.folder, each)) for each in [*words, *logs]]
    by_id = len(job.id) > 3 and job.id in re.findall(r"\d+", name)
    outputs = [each for each in _OUTPUT_DIR.findall(script) if "$" not in each]
    if outputs and not any(
        is_under(run, os.path.realpath(os.path.join(job.folder, each))) for each in outputs
    ):
        return _Link.NONE
    if by_id or run in places:
        return _Link.PATH
    if (
        outputs
        or job.name == name
        or any("$" in word and word.rstrip("/").endswith(name) for word in words)
    ):
        return _Link.NAME
    trains = _TRAINS.search(script) and not _was_going_before(seen, job)
    in_folder = job.folder and trains and is_under(run, os.path.realpath(job.folder))
    return _Link.FOLDER if in_folder else _Link.NONE


def _was_going_before(seen: Snapshot, job: SlurmJob) -> bool:
    """Return whether the run kept its pace across the job's start, so another trains it."""
    times, start = [each.written_at for each in seen.checkpoints], job.started_at
    if len(times) < 2 or not start or job.restarts:
        return False
    return any(start - (times[-1] - times[-2]) <= each < start for each in times)
