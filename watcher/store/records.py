"""What the daemon stores, and one transaction's worth of changes to it."""

from functools import lru_cache
from sys import intern
from typing import Any

from msgspec import Struct, field, structs

from watcher.engine.ledger import Ledger
from watcher.engine.run import Run
from watcher.model.action import Action
from watcher.model.codec import pack, unpack
from watcher.model.message import Message
from watcher.model.snapshot import Cache
from watcher.model.status import Health, IncidentRecord, RunStatus

# The parts of a `Run` that its files, or the next scan, give again.
_NOT_IN_A_RECORD = ("seen", "followed")
# The parts of a `Judgement` that only a new snapshot is asked for. Runs share these empty ones.
_UNLOADED: dict[str, Any] = {"incidents": [], "blind": {}, "failures": {}, "row_gaps": []}


class RunRecord(Struct, kw_only=True):
    """A run, and where it was found."""

    run: Run
    watch: str  # the watched path that it was found under
    found_as: str
    inode: int = 0  # of the run's folder, to know it again after a rename
    missing_since: float | None = None
    unloaded: bool = False  # its cache is on disk only; never so in a stored record

    def packed(self) -> bytes:
        """Return what no file could rebuild. The snapshot is stored apart, as a cache."""
        run = {k: v for k, v in structs.asdict(self.run).items() if k not in _NOT_IN_A_RECORD}
        return pack(structs.asdict(self) | {"run": run})

    def unload(self) -> None:
        """Free the memory that a run needs only while it changes."""
        run, self.unloaded = self.run, True
        judgement = structs.replace(run.seen.judgement, **_UNLOADED)
        run.seen = structs.replace(run.seen, cache=Cache(), judgement=judgement)
        run.packed_gauges, run.blind = b"", _shared(tuple(run.blind.items()))
        # A record that was decoded has its own copies of these.
        self.watch = intern(self.watch)
        run.last_save = next((c for c in run.checkpoints if c == run.last_save), run.last_save)

    def reload(self, stored: "RunRecord | None") -> None:
        if stored:
            self.run.seen, self.run.packed_gauges = stored.run.seen, stored.run.packed_gauges
        self.unloaded = False


@lru_cache(maxsize=64)
def _shared(blind: tuple[tuple[str, str], ...]) -> dict[str, str]:
    """Return one dict for all the runs with these blind rules. `step` never edits it in place."""
    return dict(blind)


class PendingNotice(Struct):
    """A one-off message about watcher itself, for the next daemon that starts to send."""

    rule: str
    headline: str
    summary: str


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
    host_subjects: dict[str, HostSubject] = {}
    unsure: list[str] = []  # watched paths that have not been scanned since the state was lost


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
    """Return the stored value, or `None` if it cannot be decoded."""
    try:
        return unpack(data, kind)
    except (ValueError, TypeError, AttributeError):  # the last two: it is not even bytes
        return None
