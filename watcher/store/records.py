"""What the daemon stores, and one transaction's worth of changes to it."""

from typing import Any

from msgspec import Struct, field

from watcher.engine.actions import ActionState
from watcher.engine.ledger import Ledger
from watcher.engine.run import Run
from watcher.model.action import Action
from watcher.model.codec import unpack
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
    unloaded: bool = False  # its history is on disk only; never so in a stored record

    def unload(self) -> None:
        self.run.saved_history = self.run.live_history = self.run.packed_gauges = b""
        self.unloaded = True

    def reload(self, stored: "RunRecord | None") -> None:
        self.unloaded = False
        if stored is None:
            self.drop_history()
        else:
            run, old = self.run, stored.run
            run.saved_history, run.live_history = old.saved_history, old.live_history
            run.packed_gauges = old.packed_gauges

    def drop_history(self) -> None:
        """The run is then read again from its start."""
        self.unload()
        self.cursor, self.judged_with, self.unloaded = b"", "", False


class HostSubject(Struct):
    """Something other than a run that can have incidents: a root, a filesystem, the host."""

    path: str
    since: float
    watches: list[str] = []  # whose destinations hear of it; none: all destinations
    ledger: Ledger = field(default_factory=Ledger)


class DaemonState(Struct, kw_only=True):
    """What the daemon remembers besides its runs."""

    watching_since: dict[str, float] = {}  # by watched path
    # By watched path: its `logs` setting, and since when those and event files have been read.
    reading_since: dict[str, tuple[tuple[str, ...], float]] = {}
    roots: dict[str, dict[str, int]] = {}  # by watched path: each root seen, and its device
    host_subjects: dict[str, HostSubject] = field(name="concerns", default_factory=dict)
    unsure: list[str] = []  # watched paths that have not been swept since the state was lost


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
    shown: list[RunRecord] = []  # newer than their stored form; for this process's own readers
    forgotten: list[str] = []
    incidents: dict[str, IncidentRecord | None] = {}  # by a key that is the same at each update
    messages: list[tuple[str, Message]] = []  # with their destination
    actions: list[Action] = []
    actions_done: list[int] = []
    acknowledgements_done: list[int] = []
    daemon_state: DaemonState | None = None
    health: HealthReport | None = None


def decode(data: bytes, kind: Any) -> Any:
    """None if it cannot be decoded."""
    try:
        return unpack(data, kind)
    except (ValueError, TypeError, AttributeError):  # the last two: it is not even bytes
        return None
