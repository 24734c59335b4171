"""What is known of the job behind a run, apart from its rows."""

import signal
from typing import Literal

from msgspec import Struct

Cause = Literal[
    "gpu_memory",
    "host_memory",
    "disk_full",
    "time_limit",
    "preempted",
    "cancelled",
    "gpu_error",
    "collective",
    "exception",
    "crash",
    "hung",
    "none",
]
ON_PURPOSE: tuple[Cause, ...] = ("cancelled", "time_limit", "preempted")
NOTICES = (signal.SIGUSR1, signal.SIGUSR2)  # these usually mean "save now", and not "stop"

State = Literal[
    "unknown",  # nothing shows whether the job is there
    "alive",
    "waiting",  # Slurm has requeued or suspended it
    "ending",  # it seems to have ended, and the cause may still come to light
    "ended",
]


class Failure(Struct, frozen=True):
    """Why a launch ended or is stuck."""

    cause: Cause
    evidence: str | None = None  # the one line that best states it, with secrets masked
    keyboard: bool = False  # cancelled by Ctrl-C, so the user knows already
    certain: bool = True  # else an error was printed that the job may have caught
    second_hand: bool = False  # it says only that something else failed, as an exit code does
    place: str | None = None  # where in the user's code the exception was raised
    by_scheduler: bool = False  # the evidence is the line that Slurm adds to the job's output
    by_watcher: bool = False  # watcher itself ended the job, for the reason in `evidence`

    @property
    def vagueness(self) -> int:
        """Rank how little this explains. A first cause is 0; a signal or a lost peer is more."""
        if self.by_watcher:
            return -1
        if self.cause == "none":
            return 6
        if self.evidence is None or self.second_hand:
            return 5
        if not self.certain:
            return 4
        if self.keyboard:
            return 0
        return {"cancelled": 1, "crash": 2, "collective": 3}.get(self.cause, 0)


def first_cause(*accounts: Failure | None) -> Failure | None:
    """Of several accounts of one ending, return the one that explains the others."""
    return min(filter(None, accounts), key=lambda each: each.vagueness) if any(accounts) else None


class SlurmJob(Struct, frozen=True, kw_only=True):
    id: str
    state: str = ""  # empty once Slurm has forgotten the job
    reason: str = ""
    restarts: int = 0
    wait_status: int = 0
    started_at: float | None = None  # of the present attempt
    ends_at: float | None = None  # while it runs, its time limit
    time_limit: float | None = None  # seconds
    logs: tuple[str, ...] = ()
    name: str = ""
    owner: int = -1
    folder: str = ""


class Stuck(Struct, frozen=True):
    """Where the callback's latest stacks show a job that has not stepped for a while."""

    where: str
    written_at: float
    slow_work: bool = False  # such as a save, which can take far longer than a step


class JobState(Struct, frozen=True, kw_only=True):
    """Whether a run's job is alive, and why it ended, as `job_state` answers it."""

    state: State = "unknown"
    # An ended job has none if it ended cleanly. Until it has ended, this would explain a stall.
    failure: Failure | None = None
    source: str | None = None  # the log that `failure` quotes
    exit_status: int | None = None  # negative for a signal; only `watcher run` sees it
    stuck: Stuck | None = None
    as_of: float | None = None  # the run's `progress_at`; later progress makes this stale
    output_grew: bool = False
    slurm: SlurmJob | None = None
    restarted: bool = False  # by Slurm; what the run's files say is of the attempt before

    @property
    def over(self) -> bool:
        return self.state == "ended"

    @property
    def waiting(self) -> bool:
        return self.state == "waiting"
