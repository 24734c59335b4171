"""What one look at a run found."""

from enum import Enum

from msgspec import Struct, field

from watcher.model.curve import Point
from watcher.model.incident import Incident
from watcher.model.job import Failure
from watcher.model.verification import Integrity, Verification

STATE_FILE = "trainer_state.json"
# Trainer leaves names with a leading underscore out of its pushes to the Hub.
KEPT_FOLDER = "_watcher-kept"
SET_ASIDE_FOLDER = "_watcher-rolled-back"
CALLBACK_LOG = "_watcher_log.jsonl"  # the underscore keeps it out of Trainer's `push_to_hub`
STACKS_FOLDER = "_watcher-stacks"
RESTART_LOG = "_watcher-restarts"
STOP_REQUEST = "_watcher-stop.json"


class Checkpoint(Struct, frozen=True, gc=False):
    """A complete checkpoint on disk that belongs to the run's present history."""

    path: str
    step: int
    written_at: float
    kept: bool = False  # watcher's own hard-linked copy
    verification: Verification | None = None  # `None`: not looked into
    is_step_exact: bool = True  # else nothing names its step, and `step` is the latest it can be
    ahead_of_log: int = 0  # 1 where the log counts its steps from 0

    @property
    def row_step(self) -> int:
        """The step under which the log has the last update that the checkpoint holds."""
        return self.step - self.ahead_of_log

    @property
    def integrity(self) -> Integrity:
        return self.verification.integrity if self.verification else "unverified"

    @property
    def flaw(self) -> str | None:
        return self.verification.reason if self.verification and self.verification.flaw else None


class Ending(Enum):
    FINISHED = "finished"
    STOPPED_EARLY = "stopped early"  # a clean end before the last step
    INTERRUPTED = "interrupted"  # saved with the stop flag set: preempted, so not a success


class Process(Struct, frozen=True):
    """The training process, as the callback reported it."""

    host: str
    pid: int
    launch: str  # unique to one call of `train()`
    started_at: float | None = None  # tells a reused pid apart
    pid_namespace: str | None = None  # a pid means nothing outside its own
    ranks: int | None = None  # `None`: an older callback, which leaves no word of a failure
    output: str | None = None  # the file that the job prints to
    slurm_job: str | None = None
    slurm_restarts: int = 0


class SaveSchedule(Struct, frozen=True, gc=False):
    """What the run's arguments say of its saves. `None` is unknown."""

    save_strategy: str | None = None  # "no", "steps", "epoch" or "best"
    save_total_limit: int | None = None
    save_steps: int | None = None  # Trainer gives a figure whatever the strategy

    @property
    def never_rotates(self) -> bool:
        """Whether it is known that no checkpoint gets deleted."""
        return bool(self.save_strategy) and not self.save_total_limit


class Revision(Struct, frozen=True, gc=False):
    """Counts what the reads of a run have found, so that any two snapshots can be compared."""

    cache: int = 0  # a random number for each fresh cache; counts of different ones do not compare
    additions: int = 0  # reads that found rows
    rewrites: int = 0  # reads that had to start again, since earlier rows no longer held
    runs: int = 0  # reads that found another run in the folder


class Judgement(Struct, frozen=True, kw_only=True):
    """What the rules make of all the rows so far."""

    has_rows: bool = False
    incidents: list[Incident] = []
    blind: dict[str, str] = {}  # rule: why it cannot judge this run, and the cure
    failures: dict[str, str] = {}  # rule: what it raised
    first_loss: Point | None = None
    loss_step: int = 0  # of the latest loss
    doubted_after: int | None = None  # the rows since may be the start of a fault
    clocked: bool = False  # rows tell the time or the speed
    judges_gpu_memory: bool = False
    longest_eval: float = 0.0
    row_gaps: list[float] = []  # seconds between the rows that came last
    seconds_trained: float | None = None  # in the latest launch


class Cache(Struct, frozen=True, gc=False):
    """What lets the next read go on from this one. It is packed, so an idle run costs little."""

    judged_with: str = ""  # a fingerprint of the version and the settings
    cursor: bytes = b""
    history: bytes = b""
    saved_history: bytes | None = None  # as of the newest checkpoint, if live rows follow that


class Snapshot(Struct, kw_only=True, weakref=True):
    """How a run stands, by its files. Each snapshot is whole, and needs no earlier one."""

    revision: Revision = Revision()
    judgement: Judgement = field(default_factory=Judgement)
    cache: Cache = Cache()
    step: int = 0
    max_steps: int | None = None
    ending: Ending | None = None
    end_unclear: str | None = None  # why these files would show no end even if there were one
    schedule: SaveSchedule = SaveSchedule()
    checkpoints: list[Checkpoint] = []  # by step; without those of an abandoned attempt
    final_weights: Verification | None = None  # those in the run's own folder, once it has ended
    best_step: int | None = None  # of the Trainer's best checkpoint, even if that is gone
    best_checkpoint: str | None = None  # the Trainer's own choice, if it is on disk
    progress_at: float | None = None  # file time of the newest state file or live log
    activity_at: float | None = None  # newest time of any other file in the run
    live_log: bool = False  # rows arrive between checkpoints
    is_printed: bool = False  # they are read from the job's output, for want of a structured log
    # Only of a log whose writer holds rows back: the seconds that it shows to have had none.
    known_silence: float | None = None
    general_log: bool = False  # its log is neither the callback's nor a framework's sidecar
    framework: str = "trainer"  # the name of its adapter in `frameworks/`
    process: Process | None = None
    failure: Failure | None = None  # of the latest launch, where the run's own logs record one
    problem: str | None = None  # why the newest state cannot be read; names the file
    saving: bool = False  # the problem is only a checkpoint that has no state file yet
    look_again_in: float | None = None  # seconds; something may change that no scan would notice
    no_loss: str | None = None  # the log has keys, but none known as a loss; says what to set
    restart_log: bytes = b""  # what `watcher run` has noted of its restarts, still packed
    notes: list[str] = []  # harmless oddities, such as skipped text around the JSON

    @property
    def ended(self) -> bool:
        """Whether training is over. An interrupted run is expected back, so it has not ended."""
        return self.ending in (Ending.FINISHED, Ending.STOPPED_EARLY)

    @property
    def last_write(self) -> float:
        return max(self.progress_at or 0.0, self.activity_at or 0.0)
