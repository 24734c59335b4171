"""The list of the files that a job writes, which makes them one run wherever they are."""

import json
import os
from contextlib import suppress

import msgspec

from watcher.files.content import bytes_or_empty

_MOST_BYTES = 1024 * 1024
WRITTEN_LIST = "_watcher-written.json"


class Written(msgspec.Struct, frozen=True):
    logs: tuple[str, ...] = ()
    saves: tuple[str, ...] = ()  # files of weights
    since: float = 0.0  # when the job began; a checkpoint that is older is another job's


def read_written(run: str) -> Written:
    with suppress(ValueError):  # unlike msgspec, json carries undecodable names
        listed = bytes_or_empty(f"{run}/{WRITTEN_LIST}", count=_MOST_BYTES)
        return msgspec.convert(json.loads(listed), Written)
    return Written()


def write_written(run: str, written: Written) -> None:
    """Replace the run's list of written files. Raises OSError."""
    with open(f"{run}/{WRITTEN_LIST}.new", "w", encoding="ascii") as file:
        json.dump(msgspec.structs.asdict(written), file)
    os.replace(file.name, f"{run}/{WRITTEN_LIST}")
