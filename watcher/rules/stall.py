"""`stall`: the job has ended before the run did, or shows no progress for unusually long."""

import re
import signal

from msgspec.structs import replace

from watcher.model.incident import Fault, Severity
from watcher.model.job import Failure, JobState
from watcher.model.snapshot import Ending, Snapshot
from watcher.model.text import duration
from watcher.rules.base import RuleSpec
from watcher.rules.stall_causes import ACCOUNTS, CTRL_C
from watcher.rules.stall_timer import ProgressTimer, StallSettings

# Incident keys:
DIED = "died"  # the job is known to have ended
QUIET = "went quiet"  # the files cannot tell an end from a hang
FAILED_AFTER = "failed after training"  # as in the last save or evaluation
SHORT_OF_TIME = "short of time"  # the run is still going
STOPPED_KEYS = (DIED, "stall", QUIET)

SILENCE = "seconds without progress"
_EXCEPTION_NAME = re.compile(r"(?:\w+\.)*(\w{1,40}(?:Error|Exception))(?::|$)")


def failed(failure: Failure, source: str | None = None) -> Fault:
    """Word a failure. `source` is the log that its evidence is from."""
    account = CTRL_C if failure.keyboard else ACCOUNTS[failure.cause]
    headline, message = account.headline, account.sentence
    if failure.cause == "exception":
        name = _EXCEPTION_NAME.match(failure.evidence or "")
        headline = f"uncaught {name[1]}" if name else "failed with an error"
    if failure.by_watcher and failure.cause in ("hung", "none"):  # its evidence is the reason
        headline, message = "ended by watcher", f"{failure.evidence or 'Watcher ended the job'}."
        account = replace(account, advice="")
    elif failure.evidence and failure.evidence != "KeyboardInterrupt":
        message = f"{message}: {failure.evidence}"
    else:
        message += "."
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


def ended(seen: Snapshot, job: JobState) -> tuple[str, Fault] | None:
    """Return the incident key and the fault of a job that is over, or `None` for a clean end."""
    if not (failure := job.failure):
        return None
    unexplained = failure.cause == "none" and not failure.by_watcher
    if unexplained and seen.ending is Ending.INTERRUPTED:
        return DIED, told_to_stop()
    fault = failed(failure, job.source)
    if unexplained and seen.end_unclear:
        return QUIET, _went_quiet(fault, "The job has ended, and no failure shows.", seen)
    if unexplained and not seen.process:
        fault = replace(fault, headline="job ended before the run did")
    if job.exit_status and failure.second_hand and failure.cause == "exception":
        fault = replace(fault, headline=f"exit code {job.exit_status}", advice="")
    is_told = (job.exit_status or 0) < 0 and failure.evidence in signal.Signals.__members__
    sentences = ["" if is_told else _exit_sentence(job.exit_status), fault.message]
    if seen.process and failure.evidence is None:
        sentences.append(f"It was process {seen.process.pid} on {seen.process.host}.")
    if seen.ended:
        sentences.insert(0, "Training had ended, but what came after it failed.")
        fault = replace(fault, advice="See that the model was saved, and whole.")
    message = " ".join(filter(None, sentences))
    return FAILED_AFTER if seen.ended else DIED, replace(fault, message=message)


def overdue(seen: Snapshot, job: JobState, timer: ProgressTimer, now: float) -> tuple[str, Fault]:
    """Return the incident key and the fault of a silent job that is not known to be over."""
    key, failure = RULE.name, job.failure
    if failure and (failure.certain or job.state != "alive"):
        fault = failed(failure, job.source)
    elif seen.ending is Ending.INTERRUPTED:
        fault = told_to_stop()
    elif job.state == "alive" and not seen.end_unclear:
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
    fault = replace(fault, metric=SILENCE, normal=timer.usual_gap or None, detail=fault.message)
    return key, with_silence(fault, now - timer.progress_at)


def with_silence(fault: Fault, silence: float) -> Fault:
    """Word a stall afresh for how long the run has been silent by now."""
    if fault.metric != SILENCE or fault.detail is None:
        return fault
    message = silence_message(silence, fault.normal, fault.detail)
    return replace(fault, message=message, value=silence)


def silence_message(silence: float, usual_gap: float | None, detail: str) -> str:
    usually = f"; there is usually some every {duration(usual_gap)}" if usual_gap else ""
    return f"No progress for {duration(silence)}{usually}. {detail}".strip()


def told_to_stop() -> Fault:
    message = "The run was told to stop, saved, and has not been resumed."
    return replace(failed(Failure("cancelled")), message=message)


def _exit_sentence(status: int | None) -> str:
    if not status:
        return ""
    name = next((each.name for each in signal.Signals if each == -status), None)
    return (
        f"The command was ended by {name}." if name else f"The command exited with code {status}."
    )


def _hung(seen: Snapshot, job: JobState) -> Fault:
    fault = failed(Failure("hung"))
    if job.stuck:
        return replace(
            fault,
            message=f"The job is hung, stuck in {job.stuck.where}.",
            evidence=job.stuck.where,
            advice="Every rank's full stack is in the run's _watcher-stacks.",
        )
    pid = seen.process.pid if seen.process else "PID"
    advice = f"To see where a hung job is stuck, run `py-spy dump --pid {pid}`."
    fault = replace(fault, advice=advice)
    if job.slurm and not seen.process:
        message = f"Slurm job {job.slurm.id} is still running, so it seems hung."
        return replace(fault, message=message)
    return fault


def _went_quiet(fault: Fault, said: str, seen: Snapshot) -> Fault:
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
    keys=(DIED, QUIET, FAILED_AFTER, SHORT_OF_TIME),
    minor_keys=(QUIET, SHORT_OF_TIME),
)
