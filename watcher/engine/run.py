"""All that watcher knows of one run. `step` judges it, and sets its state."""

from collections.abc import Sequence

from msgspec import Struct, field

from watcher.checkpoints.last_good import (
    beyond_doubt,
    to_resume,
    without_spare_copies,
    worth_going_back,
)
from watcher.engine.change import HighWaterMark
from watcher.engine.gauges import Gauges
from watcher.engine.ledger import Entry, Ledger
from watcher.history.history import Findings
from watcher.model.codec import unpack
from watcher.model.incident import Incident, Severity
from watcher.model.job import JobState
from watcher.model.restart import Restart, RestartState
from watcher.model.snapshot import Checkpoint, Snapshot
from watcher.model.status import RunState
from watcher.rules import stall
from watcher.rules.base import Harm
from watcher.rules.catalog import harm
from watcher.rules.settings import RuleSet
from watcher.rules.stall_timer import ProgressTimer


class Copies(Struct):
    """What `keep_last_good` has asked for since watcher started, and how that went."""

    asked: int | None = None  # a hash of the last decision
    protected: list[int] = []  # the steps that a fault may need
    holds: bool = False
    failure: str | None = None  # why the last copy could not be made


class ActionState(Struct):
    """What must be remembered of a run's actions besides what its incidents hold."""

    attempts: dict[str, int] = {}  # by command
    copies: Copies = field(default_factory=Copies)


class Run(Struct, kw_only=True):
    path: str
    name: str
    state: RunState = "running"
    seen: Snapshot = field(default_factory=Snapshot)  # the latest snapshot
    high_water: HighWaterMark = field(default_factory=HighWaterMark)
    ledger: Ledger = field(default_factory=Ledger)
    timer: ProgressTimer = field(default_factory=ProgressTimer)
    job: JobState = JobState()
    actions: ActionState = field(default_factory=ActionState)
    packed_gauges: bytes = b""  # packed, so that an idle run costs little
    last_save: Checkpoint | None = None
    problem_since: float | None = None
    blind: dict[str, str] = {}
    looked_at: float = 0.0  # when a scan last made sure that it had not moved
    followed: bool = False  # since its last snapshot, so a change is from now whatever files say
    dormant: bool = False  # over, and told or too old to tell: no news until it moves again
    restarts: list[Restart] = []  # by `watcher run`, oldest first
    will_restart: bool = False  # `watcher run` would answer a fault by itself

    @property
    def ended(self) -> bool:
        return self.seen.ended

    @property
    def active(self) -> bool:
        return not (self.ended or self.dormant)

    @property
    def has_folder(self) -> bool:
        """Whether it has been read from files, and does not only stand for a command."""
        return bool(self.seen.revision.cache)

    @property
    def is_replaced(self) -> bool:
        """Whether the snapshot shows a launch that watcher has restarted since."""
        if not self.restarts:
            return False
        last, process = self.restarts[-1], self.seen.process
        if last.state in (RestartState.TRAINING, RestartState.MOVED_ON):
            return process is not None and last.replaced == process.launch
        return last.state in (RestartState.DECIDED, RestartState.LAUNCHED)

    @property
    def continued_in(self) -> str | None:
        """The folder that the run goes on in, if a relaunch has chosen a new one."""
        elsewhere = self.restarts[-1].continued_in if self.is_replaced else None
        return elsewhere if self.has_folder and elsewhere != self.path else None

    @property
    def loss_step(self) -> int:
        """The step of the latest loss. A checkpoint after it is only presumed healthy."""
        return self.seen.judgement.loss_step

    @property
    def seconds_trained(self) -> float | None:
        return self.seen.judgement.seconds_trained

    @property
    def stalled(self) -> Entry | None:
        if not self.ledger.entries:  # as in most runs, at every scan
            return None
        return next(filter(None, map(self.ledger.open_for, stall.STOPPED_KEYS)), None)

    @property
    def incidents(self) -> list[Incident]:
        return [e.incident for e in self.ledger.entries if not (e.dropped or e.dismissed)]

    @property
    def troubles(self) -> list[Incident]:
        """The open incidents that are at least warnings."""
        return [e for e in self.incidents if e.is_open and e.fault.severity > Severity.INFO]

    @property
    def resumable(self) -> Sequence[Checkpoint]:
        """The checkpoints among which to look for a good one.

        A kept copy lasts only while a fault needs it, so otherwise its original is the one to name.
        """
        dismissed = [each.incident for each in self.ledger.open_entries() if each.dismissed]
        cleared = any(harm(each.fault) is Harm.RUINED for each in dismissed)
        doubted_after = None if cleared else self.seen.judgement.doubted_after
        checkpoints, incidents = self.checkpoints, self.incidents
        is_broken = any(each.is_open and worth_going_back(each) for each in incidents)
        if self.seen.schedule.never_rotates or not is_broken:
            checkpoints = without_spare_copies(checkpoints)
        return beyond_doubt(checkpoints, incidents, doubted_after)

    @property
    def checkpoints(self) -> Sequence[Checkpoint]:
        return self.seen.checkpoints

    def last_good(self) -> Checkpoint | None:
        """Return the checkpoint to resume from."""
        return to_resume(self.resumable, self.incidents)

    def overdue(self, rules: RuleSet, now: float) -> float:
        """Return the seconds past the point at which its silence is a stall; negative before it."""
        return self.timer.overdue(stall.RULE.of(rules), now)

    def findings(self) -> Findings:
        """Return the curves and the traces of incidents, or none if the cache does not decode."""
        try:
            return unpack(self.seen.cache.history, Findings)
        except ValueError:
            return Findings()

    def gauges(self) -> Gauges:
        return unpack(self.packed_gauges, Gauges) if self.packed_gauges else Gauges()
