"""What `status`, `incidents`, the web page and the metrics show."""

from typing import Literal, Protocol

from msgspec import Struct

from watcher.model.curve import Chart, Intervention
from watcher.model.incident import Severity
from watcher.model.job import Cause
from watcher.model.message import Fact
from watcher.model.snapshot import Checkpoint

RunState = Literal[
    "running",
    "waiting",  # Slurm has requeued or suspended it
    "finished",
    "stopped early",
    "continued",  # in another folder, after a restart
    "interrupted",
    "stalled",
    "went quiet",  # its files cannot tell an end from a hang
    "died",
    "abandoned",
    "unreadable",
]
Group = Literal["attention", "running", "rest"]


class IncidentRecord(Struct, frozen=True, kw_only=True):
    run: str
    rule: str
    severity: Severity
    step: int
    end_step: int | None
    metric: str | None
    value: float | None
    message: str
    last_good_checkpoint: str | None
    advice: str = ""
    opened_at: float | None = None  # when the daemon saw it; `check` has no clock
    ended_at: float | None = None
    actions: list[str] = []  # what watcher did about it
    cause: Cause | None = None  # of a `stall`
    evidence: str | None = None
    normal: float | None = None
    detail: str | None = None  # of a silence: what `message` says after the figures
    latest_value: float | None = None  # of an open one; `value` is what `message` tells of
    acknowledged: bool = False
    dismissed: bool = False  # as a false alarm
    headline: str = ""  # a few plain words, where the rule's name says too little
    onset_step: int | None = None  # at which it began; `step` is where it was detected

    @property
    def since(self) -> int:
        return self.step if self.onset_step is None else self.onset_step


class RunStatus(Struct, frozen=True, kw_only=True):
    run: str
    name: str
    state: RunState
    step: int
    max_steps: int | None = None
    steps_per_second: float | None = None
    seconds_left: float | None = None
    loss: float | None = None
    recent_loss: list[float] = []  # for a sparkline
    reward: float | None = None  # of an RL run, whose loss says nothing
    recent_reward: list[float] = []
    alive_at: float | None = None  # the last sign of life
    incidents: list[IncidentRecord] = []  # the open ones
    blind: dict[str, str] = {}  # rule: why, and the setting that would fix it
    progress_at: float | None = None  # when it reached `step`
    last_good_checkpoint: str | None = None  # the answer of `watcher last-good`
    problem: str | None = None  # why its newest files cannot be read


class RunDetail(Struct, frozen=True, kw_only=True):
    status: RunStatus
    incidents: list[IncidentRecord]  # open and ended, oldest first
    charts: list[Chart]  # each curve over the whole run
    close_ups: list[Chart | None]  # one for each of `incidents`: its metric around the onset
    checkpoints: list[Checkpoint]
    way_back: list[Fact] = []  # how to resume, if there is cause to
    interventions: list[Intervention] = []
    uncharted: list[str] = []  # metrics for which there was no room
    gone_at: float | None = None  # when its folder was found to be missing


class DestinationHealth(Struct, frozen=True, kw_only=True):
    name: str
    waiting: int = 0
    last_sent_at: float | None = None
    failing_since: float | None = None
    error: str | None = None


class Health(Struct, frozen=True, kw_only=True):
    running: bool
    host: str = ""
    started_at: float | None = None
    swept_at: float | None = None  # the last scan of the root furthest behind; a public name
    problems: list[str] = []  # lost roots, a full state disk and the like
    destinations: list[DestinationHealth] = []
    incidents: list[IncidentRecord] = []  # open, and about a host, root or filesystem
    absent: list[str] = []  # watched paths that do not exist, and never did

    @property
    def ok(self) -> bool:
        failing = any(each.failing_since is not None for each in self.destinations)
        return self.running and not self.problems and not failing


class Silence(Struct, frozen=True, kw_only=True):
    id: int
    run_glob: str
    rule: str | None
    until: float


class Fleet(Protocol):
    """A read-only view of the state. Safe to call from any thread; never touches a run folder."""

    def runs(self) -> list[RunStatus]: ...

    def detail(self, run: str) -> RunDetail | None: ...

    def health(self) -> Health: ...

    def incidents(self, limit: int) -> list[IncidentRecord]:
        """Return the newest incidents, newest first."""

    def silences(self, now: float) -> list[Silence]: ...
