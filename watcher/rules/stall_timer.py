"""The stall timer: when a run last moved, how often it usually does, and when it is overdue."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median_low
from typing import Annotated

from msgspec import Struct

from watcher.model.job import JobState
from watcher.model.snapshot import Checkpoint, Snapshot
from watcher.model.text import duration
from watcher.rules.base import Context
from watcher.rules.settings import RuleSettings, Seconds, about

FLOOR = 15 * 60.0
MISSED_GAPS = 3
UNSEEN_EVALUATION = 3600.0  # a sidecar log is silent during one, however long it turns out to be
UNKNOWN_PACE = 12 * 3600.0
# A hung job can go on writing logs, so other files put a stall off, but not for ever.
LONGEST_POSTPONEMENT = 6 * 3600.0
LONG_DEAD = 3600.0  # overdue, for a run that stopped before watching began
ABANDONED = 3 * 86400.0  # overdue
_GAPS_KEPT = 9
_COPIED = 1.0  # checkpoints closer together than this were copied, not trained


class StallSettings(RuleSettings, frozen=True, kw_only=True):
    after: Annotated[
        Seconds | None, about("Time without progress; by default, from the run's own pace")
    ] = None


class ProgressTimer(Struct):
    """Its times are the daemon's, so a file server's clock does not matter."""

    progress_at: float = 0.0
    activity_at: float = 0.0
    gaps: list[float] = []
    evaluation: float = 0.0  # the longest so far
    least: float = FLOOR
    known_silence: float | None = None  # the snapshot's, where no checkpoints give a pace
    stalled_launch: str | None = None  # the callback's, when the latest stall began
    first_in_job: tuple[int, float] | None = None  # step and file time, in this Slurm attempt

    @property
    def alive_at(self) -> float:
        return max(self.progress_at, self.activity_at)

    @property
    def usual_gap(self) -> float:
        """One long gap may be downtime; two in a row are a new pace."""
        return max(median_low(self.gaps), min(self.gaps[-2:])) if self.gaps else 0.0

    def limit(self, settings: StallSettings) -> float:
        usual = max(self.least, MISSED_GAPS * self.usual_gap) + 2 * self.evaluation
        limit = usual if settings.after is None else settings.after
        # Rows may be waiting in the writer's buffer, unless the log itself shows that none came.
        may_be_held_back = self.known_silence is not None and self.known_silence <= limit
        return max(limit, UNKNOWN_PACE) if may_be_held_back else limit

    def overdue(self, settings: StallSettings, now: float) -> float:
        """Seconds past the point at which this is a stall; negative before it."""
        alive_at = min(self.alive_at, self.progress_at + LONGEST_POSTPONEMENT)
        return now - alive_at - self.limit(settings)

    def blind(self, settings: StallSettings, context: Context) -> str | None:
        if not settings.enabled or settings.after is not None or self.least != UNKNOWN_PACE:
            return None
        lack = (
            f"one checkpoint gives no pace, so a stall counts only after {duration(UNKNOWN_PACE)}"
        )
        return context.blindness(lack, "add WatcherCallback", setting="set rules.stall.after")

    def learn_pace(
        self,
        before: Snapshot,
        found: Snapshot,
        saves: Sequence[Checkpoint],
        waited: float | None,
        row_gaps: Sequence[float],
    ) -> None:
        """`saves` are consecutive. `waited` is how long this progress took, if that was watched."""
        by_rows = _is_paced_by_rows(found)
        self.known_silence = found.known_silence if by_rows else None
        if by_rows != _is_paced_by_rows(before):
            self.gaps = []
        watched = [] if waited is None else [waited]
        if found.process:  # the callback's signs of progress come far more often than its rows
            gaps = watched if found.process == before.process else []
        elif by_rows:
            gaps = list(row_gaps) or watched
        else:
            gaps = _gaps([save.written_at for save in saves])
        self.gaps = (self.gaps + [gap for gap in gaps if gap >= _COPIED])[-_GAPS_KEPT:]

        self.evaluation = 0.0 if found.process else found.judgement.longest_eval
        self.least = FLOOR
        if not by_rows and not self.gaps:
            self.least = UNKNOWN_PACE
        elif by_rows and not found.process and not self.evaluation:
            self.least = UNSEEN_EVALUATION

    def restart(
        self, before: Snapshot, found: Snapshot, now: float, *, moved: bool, watched: bool
    ) -> None:
        """`watched`: the run was under watch, so a change is from now whatever its files say."""

        def when(file_time: float) -> float:
            return now if watched else min(now, file_time or now)

        if moved or not self.progress_at:
            self.progress_at = when(found.progress_at or found.last_write)
        if found.last_write > before.last_write:
            self.activity_at = when(found.last_write)

    def follow_job(self, job: JobState, now: float, *, stalled: bool) -> None:
        """Time in Slurm's queue is no silence, and output that grows is a sign of life."""
        if job.waiting and not stalled:
            self.progress_at = now
        elif job.output_grew:
            self.activity_at = now

    def shift(self, seconds: float) -> None:
        self.progress_at += seconds
        self.activity_at += seconds

    def discount(self, seconds: float, now: float) -> None:
        self.progress_at = min(now, self.progress_at + seconds)


def _is_paced_by_rows(seen: Snapshot) -> bool:
    """Return whether rows show progress better than checkpoints do. Held-back rows do not."""
    return seen.live_log and (seen.known_silence is None or not seen.checkpoints)


def _gaps(times: list[float]) -> list[float]:
    return [later - earlier for earlier, later in pairwise(times)]
