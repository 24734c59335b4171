"""Reads a few TrainingArguments from `training_args.bin`, without unpickling it."""

import io
import zipfile
from collections.abc import Mapping
from itertools import pairwise

from watcher.files import pickles
from watcher.files.content import read_bytes
from watcher.files.values import whole
from watcher.model.snapshot import SaveSchedule
from watcher.model.text import printable

_FILE = "training_args.bin"
_LARGEST = 1 << 20
_PLAIN = ("push_to_hub", "save_total_limit")
_STRATEGIES = ("no", "steps", "epoch", "best")


def arguments_in(folder: str) -> dict[str, object]:
    """Return the arguments that are saved in a folder, or none if they cannot be read."""
    try:
        data = read_bytes(f"{folder}/{_FILE}", count=_LARGEST)
        if data.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                pickle = next(name for name in archive.namelist() if name.endswith("data.pkl"))
                data = archive.open(pickle).read(_LARGEST)
        values = list(pickles.values(data))
    except Exception:  # zipfile alone raises half a dozen kinds
        return {}
    # The first of each name: a nested config may repeat it.
    found = {str(name): value for name, value in reversed(list(pairwise(values))) if name in _PLAIN}
    if "save_strategy" in values:  # an enum's class comes before its value
        following = values[values.index("save_strategy") + 1 :][:3]
        found["save_strategy"] = next((each for each in following if each in _STRATEGIES), None)
    return found


def schedule_of(arguments: Mapping[str, object]) -> SaveSchedule:
    strategy = arguments.get("save_strategy")
    return SaveSchedule(
        save_strategy=printable(strategy[:20]) if isinstance(strategy, str) else None,
        save_total_limit=whole(arguments.get("save_total_limit")) or None,
        save_steps=whole(arguments.get("save_steps")) or None,
    )
