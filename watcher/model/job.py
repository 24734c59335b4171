"""What is known of the job behind a run, apart from its rows."""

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
