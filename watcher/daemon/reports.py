"""What other threads tell the main loop. They never touch a run's state themselves."""

from collections.abc import Callable
from queue import SimpleQueue

from msgspec import Struct

from watcher.jobs.probes.host import Readings
from watcher.model.action import Outcome
from watcher.model.disk import Disk
from watcher.model.job import JobState
from watcher.model.snapshot import Snapshot


class RunChanged(Struct, kw_only=True):
    """A run's files have changed."""

    watch: str
    path: str
    found_as: str
    inode: int  # 0 if unknown
    snapshot: Snapshot
    job: JobState | None  # of a run that is new or has ended; a scan finds that of the others


class ScanDone(Struct, kw_only=True):
    """Every run under a watched path has been looked at, so its silence means something."""

    watch: str
    began: float  # monotonic
    runs: frozenset[str]
    unread: frozenset[str]  # among `runs`, but not yet read to their end
    roots: dict[str, int]  # with their devices
    lost: dict[str, str]  # folder: why it cannot be read
    tidied: set[str]  # earlier roots that were simply deleted from under a glob or a link
    absent: bool  # the watched path does not exist at all
    disks: dict[str, Disk]
    jobs: dict[str, JobState]  # of the runs in progress, from before their files were read


class ScanReport(Struct):
    """Wraps a report. `taken` lets its scanner go on, and returns whether it still counts."""

    report: RunChanged | ScanDone
    taken: Callable[[], bool]


Inbox = SimpleQueue[ScanReport | Readings | Outcome | None]  # `None` only wakes the loop
