"""Whether a run has ended, and how."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from watcher.model.observation import Ending
from watcher.sources.errors import BadFile
from watcher.sources.files import parse_object, read_bytes
from watcher.sources.folders.listing import RESULTS
from watcher.sources.folders.snapshot import RunFiles
from watcher.sources.values import number

_SMALL_FILE = 1 << 20
# The pickled name, its memo, then True. Searched for, since unpickling runs code.
_PUSHES_TO_HUB = re.compile(rb"push_to_hub(q.|r....|\x94)\x88", re.DOTALL)


def after_return(step: int, max_steps: int | None) -> Ending:
    return Ending.STOPPED_EARLY if max_steps and step < max_steps else Ending.FINISHED


def ending_of_state(
    header: Mapping[str, Any], step: int, max_steps: int | None, *, returned: bool
) -> Ending | None:
    if returned or (max_steps and step >= max_steps):
        return after_return(step, max_steps)
    callbacks = header.get("stateful_callbacks")
    if _dig(callbacks, "TrainerControl", "args", "should_training_stop") not in (True, "true"):
        return None
    stopper = _dig(callbacks, "EarlyStoppingCallback")
    for each in stopper if isinstance(stopper, list) else [stopper]:
        patience = number(_dig(each, "args", "early_stopping_patience"))
        counter = number(_dig(each, "attributes", "early_stopping_patience_counter"))
        if patience is not None and counter is not None and counter >= patience:
            return Ending.STOPPED_EARLY
    return Ending.INTERRUPTED


def hinted_ending(files: RunFiles, after: float, last_epoch: float | None) -> Ending | None:
    """What final weights or results suggest, if they were written after the last progress."""
    newer = [file for file in files.results if file.written_at > after]
    results = [file for file in newer if file.path.endswith(RESULTS)]
    for file in results:
        epoch = number(_dig(parse_object(_small(file.path)), "epoch"))
        if epoch and last_epoch and epoch >= last_epoch * 0.995:
            return Ending.FINISHED
    # Pushing to the Hub copies the weights into the run folder after every checkpoint.
    if results or (newer and not _PUSHES_TO_HUB.search(_small(f"{files.run}/training_args.bin"))):
        return Ending.STOPPED_EARLY
    return None


def _small(path: str) -> bytes:
    with suppress(BadFile, OSError):
        return read_bytes(path, count=_SMALL_FILE)
    return b""


def _dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
