"""Gathers the evidence on a run's job once, for `job_state` to weigh."""

import os
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from watcher.jobs import exit_record
from watcher.jobs.output import stacks
from watcher.jobs.output.follower import OutputFollower
from watcher.jobs.output.logs import LogFinder
from watcher.jobs.state import JobEvidence
from watcher.model.job import SlurmJob
from watcher.model.snapshot import Snapshot


def in_files(
    run: str,
    seen: Snapshot,
    job_logs: Sequence[str],
    now: float,
    finder: LogFinder | None = None,
) -> JobEvidence:
    """Gather what the run's folder and its job's output show. No host is probed.

    `job_logs` are the patterns of that setting. Runs that share a folder of logs share a `finder`.
    """
    return _gather(run, JobEvidence(seen=seen, now=now), job_logs, finder or LogFinder(), ())


def on_this_host(run: str, seen: Snapshot, job_logs: Sequence[str], now: float) -> JobEvidence:
    """Gather what the files show, and add this host's processes and Slurm's answer."""
    from watcher.jobs.probes.host import Probes  # slow to load, and `check` probes nothing
    from watcher.jobs.probes.trainers import trainers_of

    if seen.ended:
        return in_files(run, seen, job_logs, now)
    trainers = [] if seen.process else trainers_of([run])[run]
    job = _ask_slurm(run, seen, next((each.slurm_job for each in trainers), None))
    probed = JobEvidence(
        seen=seen,
        now=now,
        process_alive=Probes().is_alive(seen.process) if seen.process else bool(trainers) or None,
        slurm=job,
        slurm_answers=job is not None,
    )
    return _gather(run, probed, job_logs, LogFinder(), [p for t in trainers for p in t.outputs])


def with_records(run: str, evidence: JobEvidence, *, may_have_exited: bool = True) -> JobEvidence:
    """Add what the callback and `watcher run` have left in the run's folder."""
    seen = evidence.seen
    if may_have_exited:
        evidence = replace(evidence, noted=exit_record.read(run, seen))
    if seen.ended or not (seen.process and (ranks := seen.process.ranks)):
        return evidence
    got_sigterm = not evidence.process_alive and stacks.got_sigterm(run, ranks)
    return replace(evidence, got_sigterm=got_sigterm, stuck=stacks.stuck(run, ranks))


def named_logs(seen: Snapshot, job: SlurmJob | None) -> list[str]:
    """Return the files that the callback and Slurm say the job prints to."""
    own = [seen.process.output] if seen.process and seen.process.output else []
    return [*own, *(job.logs if job else ())]


def slurm_id(seen: Snapshot, job: SlurmJob | None) -> str | None:
    return job.id if job else seen.process.slurm_job if seen.process else None


def _gather(
    run: str, evidence: JobEvidence, job_logs: Sequence[str], finder: LogFinder, more: Sequence[str]
) -> JobEvidence:
    seen, output = evidence.seen, OutputFollower()
    logs = finder.find(run, job_logs, slurm_id(seen, evidence.slurm))
    if not seen.ended:  # a job's own output goes on with its next run
        logs = [*named_logs(seen, evidence.slurm), *more, *logs]
    output.look(logs, at_once=not seen.ended)
    return with_records(run, replace(evidence, output=output.printed()))


def _ask_slurm(run: str, seen: Snapshot, hint: str | None) -> SlurmJob | None:
    from watcher.jobs.probes import slurm
    from watcher.jobs.probes.slurm_match import match

    if slurm.is_installed():
        with suppress(slurm.SlurmError, OSError):
            owner = os.stat(run).st_uid
            queue = slurm.Slurm().ask([owner], [] if seen.process else [owner])
            return match(run, owner, seen, queue, hint)
    return None
