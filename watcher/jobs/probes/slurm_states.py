"""What a Slurm job's state says of the run that it trains."""

import signal

from watcher.model.job import Cause, Failure, SlurmJob

_WAITING = ("PENDING", "REQUEUED", "REQUEUE_FED", "CONFIGURING", "SUSPENDED", "STOPPED")
_ENDED: dict[str, Cause] = {
    "TIMEOUT": "time_limit",
    "DEADLINE": "time_limit",
    "PREEMPTED": "preempted",
    "NODE_FAIL": "crash",
    "BOOT_FAIL": "crash",
    "CANCELLED": "cancelled",
    "OUT_OF_MEMORY": "host_memory",
    "FAILED": "exception",
    "COMPLETED": "none",
    "": "none",
}
_HELD = ("REQUEUE_HOLD", "SPECIAL_EXIT")
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_NEAR_LIMIT_SECONDS = 900.0


def is_waiting(job: SlurmJob) -> bool:
    return job.state in _WAITING and not _is_held(job)


def has_ended(job: SlurmJob) -> bool:
    return job.state in _ENDED or _is_held(job)


def ending_of(job: SlurmJob, *, told_to_stop: bool = False) -> Failure | None:
    """Return why the job ended, if it has. `told_to_stop`: the run saved and left on a signal."""
    if _is_held(job):
        return Failure("preempted", f"Slurm job {job.id} was requeued and is held ({job.reason})")
    if job.state not in _ENDED:
        return None
    cause, said = _ENDED[job.state], f"Slurm job {job.id} ended as {job.state}"
    status = job.wait_status >> 8
    number = job.wait_status & 0x7F or (status - 128 if 128 < status < 160 else 0)
    signalled = job.state == "FAILED" and number in _STOP_SIGNALS
    if (signalled or (told_to_stop and cause == "none")) and _left(job) <= _NEAR_LIMIT_SECONDS:
        return Failure("time_limit", f"{said}, on a signal shortly before its time limit")
    if job.state != "FAILED":
        return Failure(cause, None if cause == "none" else said)
    if number:
        return Failure(
            "cancelled" if signalled else "crash", f"{said}, by signal {number}", second_hand=True
        )
    return Failure(cause, f"{said}, with exit code {status}", second_hand=True)


def _is_held(job: SlurmJob) -> bool:
    """Return whether the job is queued, but will not start again by itself."""
    return job.state in _HELD or (job.state == "PENDING" and "held" in job.reason.lower())


def _left(job: SlurmJob) -> float:
    if not (job.time_limit and job.started_at and job.ends_at):
        return float("inf")
    return job.started_at + job.time_limit - job.ends_at
