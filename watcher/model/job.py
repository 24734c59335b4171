"""What is known of the job behind a run, apart from its rows."""

from collections.abc import Iterable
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


class Failure(Struct, frozen=True):
    """Why a launch ended or is stuck."""

    cause: Cause
    evidence: str | None = None  # the one line that best states it, with secrets masked
    keyboard: bool = False  # cancelled by Ctrl-C, so the user knows already
    certain: bool = True  # else an error was printed that the job may have caught


def first_cause(failures: Iterable[Failure | None]) -> Failure | None:
    """Of several witnesses' accounts of one ending, the one that explains the others."""
    known = [each for each in failures if each]
    return min(known, key=lambda each: (not each.certain, _vagueness(each)), default=None)


def _vagueness(failure: Failure) -> int:
    # The scheduler's and the kernel's kills look like a bare signal or a lost peer from inside.
    if failure.cause == "cancelled":
        return 1 if failure.keyboard else 3
    return {"crash": 2, "collective": 2, "hung": 4, "none": 5}.get(failure.cause, 0)
