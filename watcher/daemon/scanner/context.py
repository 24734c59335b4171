"""What the scanners of one config have in common."""

from collections.abc import Callable

from msgspec import Struct, field

from watcher.daemon.reports import Inbox
from watcher.jobs.probes.host import Probes
from watcher.model.clock import Clock
from watcher.model.job import SlurmJob
from watcher.model.snapshot import Snapshot
from watcher.scan.schedule import Budget
from watcher.settings import Watch


class ScanContext(Struct, kw_only=True):
    """Several threads use this, with single dict and list operations that need no lock."""

    watches: list[Watch]
    interval: float
    inbox: Inbox
    clock: Clock
    snapshot_of: Callable[[str], Snapshot | None]  # the latest that the main loop has
    active: dict[str, Snapshot]  # kept by the main loop: the runs in progress
    probes: Probes = field(default_factory=Probes)
    claims: dict[str, str] = {}  # run: watched path; symlinks can lead several to one run
    slurm_jobs: dict[str, SlurmJob] = {}  # by run, as stored
    budget: Budget = field(default_factory=Budget)
