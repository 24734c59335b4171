"""`stall`: the job has ended before the run did, or shows no progress for unusually long."""

import re

from msgspec.structs import replace

from watcher.model.incident import Fault, Severity
from watcher.model.job import Failure, JobStatus
from watcher.model.observation import Ending, Observation
from watcher.model.text import duration
from watcher.rules.base import RuleSpec
from watcher.rules.stall_causes import ACCOUNTS, CTRL_C
from watcher.rules.stall_timer import ProgressTimer, StallSettings

# Incident keys:
DIED = "died"  # the job is known to have ended
QUIET = "went quiet"  # the files cannot tell an end from a hang
SHORT_OF_TIME = "short of time"  # the run is still going
STOPPED_KEYS = (DIED, "stall", QUIET)

SILENCE = "seconds without progress"
_EXCEPTION_NAME = re.compile(r"(?:\w+\.)*(\w{1,40}(?:Error|Exception))(?::|$)")
_TOLD_TO_STOP = "The run was told to stop, saved, and has not been resumed."


def failed(failure: Failure, source: str | None = None) -> Fault:
    """`source` is the log that the evidence is from."""
    account = CTRL_C if failure.keyboard else ACCOUNTS[failure.cause]
    headline, message = account.headline, account.sentence
    if failure.cause == "exception":
        name = _EXCEPTION_NAME.match(failure.evidence or "")
        headline = f"uncaught {name[1]}" if name else "failed with an error"
    if failure.evidence and failure.evidence != "KeyboardInterrupt":
        message = f"{message.removesuffix('.')}: {failure.evidence}"
    places = [] if failure.cause == "cancelled" else [failure.place]
    where = "; see ".join(filter(None, [*places, source]))
    return Fault(
        rule=RULE.name,
        severity=account.severity,
        headline=headline,
        message=message + (f" [in {where}]" if where else ""),
        advice=account.advice,
        cause=failure.cause,
        evidence=failure.evidence,
    )


def ended(seen: Observation, job: JobStatus) -> tuple[str, Fault]:
    """The incident key and the fault, for a job that is over."""
    failure = job.failure or Failure("none")
    if failure.cause == "none" and seen.ending is Ending.INTERRUPTED:
        return DIED, replace(failed(Failure("cancelled")), message=_TOLD_TO_STOP)
    fault = failed(failure, job.source)
    if failure.cause == "none" and seen.end_unclear:
        return QUIET, _went_quiet(fault, "The job has ended, and no failure shows.", seen)
    if failure.cause == "none" and not seen.process:
        fault = replace(fault, headline="job ended before the run did")
    if seen.process and failure.evidence is None:
        where = f" It was process {seen.process.pid} on {seen.process.host}."
        fault = replace(fault, message=fault.message + where)
    return DIED, fault


def overdue(
    seen: Observation, job: JobStatus, timer: ProgressTimer, now: float
) -> tuple[str, Fault]:
    """The incident key and the fault, for a job that is not known to be over."""
    silence, usual = now - timer.progress_at, timer.usual_gap or None
    said = f"No progress for {duration(silence)}"
    said += f"; there is usually some every {duration(usual)}." if usual else "."
    key, failure = RULE.name, job.failure
    if failure and (failure.certain or not job.alive):
        fault = failed(failure, job.source)
    elif seen.ending is Ending.INTERRUPTED:
        fault = replace(failed(Failure("cancelled")), message=_TOLD_TO_STOP)
    elif job.alive and not seen.end_unclear:
        fault = _hung(seen, job)
    else:
        fault = Fault(
            rule=RULE.name,
            severity=Severity.CRITICAL,
            message="",
            advice="Check the job: it may have hung, crashed, or stopped early between two saves.",
            cause="none",
        )
        if seen.end_unclear:
            key, fault = QUIET, _went_quiet(fault, "", seen)
    message = f"{said} {fault.message}".strip()
    return key, replace(fault, message=message, metric=SILENCE, value=silence, normal=usual)


def with_silence(fault: Fault, silence: float) -> Fault:
    """The same account with today's figure, for a reminder."""
    if fault.metric != SILENCE or fault.value is None:
        return fault
    message = fault.message.replace(duration(fault.value), duration(silence), 1)
    return replace(fault, message=message, value=silence)


def _hung(seen: Observation, job: JobStatus) -> Fault:
    fault = failed(Failure("hung"))
    if job.stuck_in:
        return replace(
            fault,
            message=f"The job is hung, stuck in {job.stuck_in}.",
            evidence=job.stuck_in,
            advice="Stop it and resume. Every rank's full stack is in the run's _watcher-stacks.",
        )
    if seen.process:
        return replace(fault, advice=fault.advice.replace("PID", str(seen.process.pid)))
    if job.slurm:
        return replace(
            fault, message=f"Slurm job {job.slurm.id} is still running, so it seems hung."
        )
    return fault


def _went_quiet(fault: Fault, said: str, seen: Observation) -> Fault:
    return replace(
        fault,
        severity=Severity.WARNING,
        headline="went quiet",
        message=f"{said} The run may have finished or stopped: {seen.end_unclear}.".strip(),
        advice="If it was meant to end here, there is nothing to do.",
    )


RULE = RuleSpec(
    name="stall",
    about="A run that hangs or dies",
    defaults=StallSettings(),
    keys=(DIED, QUIET, SHORT_OF_TIME),
    minor_keys=(QUIET, SHORT_OF_TIME),
)
