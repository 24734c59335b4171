"""What the daemon stores, and one transaction's worth of changes to it."""

from msgspec import Struct, field

from watcher.engine.actions import ActionState
from watcher.engine.run import Run
from watcher.incidents.ledger import Ledger
from watcher.model.action import Action
from watcher.model.message import Message
from watcher.model.status import Health, IncidentRecord, RunStatus


class KnownIncident(Struct, frozen=True, kw_only=True):
    """An incident that was dealt with before its run's record was lost."""

    id: int
    key: str
    step: int | None  # None: unknown
    ended: bool


class RunRecord(Struct, kw_only=True):
    run: Run
    watch: str  # the watched path that it was found under
    found_as: str
    inode: int = 0  # of the run's folder, to know it again after a rename
    cursor: bytes = b""
    judged_with: str = ""  # a fingerprint of the rules; under others the history is judged again
    missing_since: float | None = None
    actions: ActionState = field(default_factory=ActionState)
    known: list[KnownIncident] = []


class HostSubject(Struct):
    """Something other than a run that can have incidents: a root, a filesystem, the host."""

    path: str
    since: float
    watches: list[str] = []  # whose destinations hear of it; none: all destinations
    ledger: Ledger = field(default_factory=Ledger)


class DaemonState(Struct, kw_only=True):
    """What the daemon remembers besides its runs."""

    watching_since: dict[str, float] = {}  # by watched path
    roots: dict[str, dict[str, int]] = {}  # by watched path: each root seen, and its device
    host_subjects: dict[str, HostSubject] = field(name="concerns", default_factory=dict)


class HealthReport(Struct):
    health: Health
    stale_at: float  # a daemon that has not written again by then is stuck


class Acknowledgement(Struct, frozen=True, kw_only=True):
    """A request from `watcher ack` that waits for the daemon."""

    run: str
    incident: int  # the id of its entry in the run's ledger
    dismiss: bool
    at: float
    id: int = 0


class Changes(Struct, kw_only=True):
    runs: list[RunRecord] = []
    statuses: dict[str, RunStatus | None] = {}  # None hides a run whose folder is gone
    forgotten: list[str] = []
    incidents: dict[str, IncidentRecord] = {}  # by a key that is the same at each update
    messages: list[tuple[str, Message]] = []  # with their destination
    actions: list[Action] = []
    actions_done: list[int] = []
    acknowledgements_done: list[int] = []
    daemon_state: DaemonState | None = None
    health: HealthReport | None = None
