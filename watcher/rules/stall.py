"""`stall`: no progress for much longer than this run's own rhythm."""

from watcher.model.incident import Fault, Severity
from watcher.model.observation import Process
from watcher.model.text import duration
from watcher.rules.base import RuleSpec
from watcher.rules.stall_timer import ProgressTimer, StallSettings

DIED = "died"  # the incident key where the process is known to be gone


def stalled(timer: ProgressTimer, now: float, *, interrupted: bool, alive: bool | None) -> Fault:
    silence = now - timer.progress_at
    usual = timer.usual_gap or None
    message = f"No progress for {duration(silence)}"
    message += f"; there is usually some every {duration(usual)}." if usual else "."
    if interrupted:
        message += " The run was told to stop, saved, and has not been resumed."
        advice = "It was probably preempted: check the queue, or start it again."
    elif alive:
        message += " The process is still there, so it is hung."
        advice = "`py-spy dump --pid PID` shows where; suspect the data loader or a collective."
    else:
        advice = "Check the job: it may have hung, crashed, or stopped early between two saves."
    return Fault(
        rule="stall",
        severity=Severity.CRITICAL,
        message=message,
        metric="seconds without progress",
        value=silence,
        normal=usual,
        advice=advice,
    )


def died(process: Process) -> Fault:
    return Fault(
        rule="stall",
        severity=Severity.CRITICAL,
        headline="process died",
        message=f"The training process ({process.pid} on {process.host}) died before the end.",
        advice="Look for a traceback in the job's output, or an out-of-memory kill in `dmesg`.",
    )


RULE = RuleSpec(
    name="stall", about="A run that hangs or dies", defaults=StallSettings(), keys=(DIED,)
)
