"""`stall`: no progress for much longer than this run's own rhythm."""

from statistics import median_low

from msgspec import Struct

from watcher.model.incident import Fault, Severity
from watcher.model.observation import Process
from watcher.model.text import duration
from watcher.settings import StallSettings

FLOOR = 15 * 60.0
MISSED_BEATS = 3
UNSEEN_EVALUATION = 3600.0  # a sidecar log is silent during one, however long it turns out to be
UNKNOWN_RHYTHM = 12 * 3600.0
# A hung job can go on writing logs, so other files put a stall off, but not for ever.
LONGEST_POSTPONEMENT = 6 * 3600.0
NO_RHYTHM = (
    f"one checkpoint gives no rhythm, so a stall counts only after {duration(UNKNOWN_RHYTHM)};"
    " set rules.stall.after, or add WatcherCallback"
)
_GAPS_KEPT = 9
_COPIED = 1.0  # checkpoints closer together than this were copied, not trained


class ProgressTimer(Struct):
    """When a run last moved, by the daemon's clock, and how often it usually does."""

    progress_at: float = 0.0
    activity_at: float = 0.0
    gaps: list[float] = []
    evaluation: float = 0.0  # the longest so far
    least: float = FLOOR

    @property
    def alive_at(self) -> float:
        return max(self.progress_at, self.activity_at)

    @property
    def usual_gap(self) -> float:
        """One long gap may be downtime; two in a row are a new rhythm."""
        return max(median_low(self.gaps), min(self.gaps[-2:])) if self.gaps else 0.0

    def learn(self, gaps: list[float]) -> None:
        self.gaps = (self.gaps + [gap for gap in gaps if gap >= _COPIED])[-_GAPS_KEPT:]

    def limit(self, settings: StallSettings) -> float:
        if settings.after is not None:
            return settings.after
        return max(self.least, MISSED_BEATS * self.usual_gap) + 2 * self.evaluation

    def overdue(self, settings: StallSettings, now: float) -> float:
        """Seconds past the point at which this is a stall; negative before it."""
        alive_at = min(self.alive_at, self.progress_at + LONGEST_POSTPONEMENT)
        return now - alive_at - self.limit(settings)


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
        message=f"The training process ({process.pid} on {process.host}) died before the end.",
        advice="Look for a traceback in the job's output, or an out-of-memory kill in `dmesg`.",
    )
