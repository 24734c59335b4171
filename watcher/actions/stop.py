"""Asks the Trainer callback to end a run."""

import json
import os
import secrets
from contextlib import suppress

from watcher.model.action import ActionError
from watcher.model.snapshot import STOP_REQUEST, Process


def request_stop(run: str, process: Process, reason: str) -> None:
    """Write a stop request. It names one launch, so a resumed run ignores it."""
    request = os.path.join(run, STOP_REQUEST)
    staging = f"{request}.{secrets.token_hex(6)}"
    try:
        with open(staging, "x", encoding="ascii") as file:
            json.dump({"launch": process.launch, "reason": reason}, file)
            with suppress(OSError):
                os.fchmod(file.fileno(), 0o644)  # the trainer may be another user
        os.replace(staging, request)
    except OSError as error:
        with suppress(OSError):
            os.unlink(staging)
        raise ActionError(
            f"cannot write the stop request into the run folder: {error.strerror}"
        ) from error
