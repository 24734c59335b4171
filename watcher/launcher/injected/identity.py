"""Decides whether a training is the one that a plan was made for."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections.abc import Mapping
from enum import Enum
from itertools import islice, zip_longest
from typing import Any

from .records import Training

# Scripts leave these to chance, so they tell trainings apart only where the folder cannot.
_UNSTEADY = ("data", "seed", "data_seed")
_DAY, _TIME = r"[01]\d[-_./]?[0-3]\d", r"[0-2]\d(?:[-_.:hm]?[0-5]\d){1,2}(?:[-_.]\d{6})?"
_STAMPS = (
    r"1\d{9}(?:\.?\d+)?",  # seconds since 1970
    rf"(?:v\d+-)?20\d\d[-_./]?{_DAY}(?:[-_./T ]{{0,2}}{_TIME})?",  # ms-swift also counts launches
    rf"(?:(?:\d\d[-_]?)?{_DAY}|[A-Z][a-z][a-z]\d\d)[-_T ]{_TIME}",
    r"(?![0-2]\d0000)[0-2]\d(?:[-_:]?[0-5]\d){2}",
    r"(?<![a-z])(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{6,}(?:-[0-9a-f]{4,})*(?![a-z])",  # a random id
)
_STAMP = re.compile(rf"(?<!\d)(?<!\d\.)(?:{'|'.join(_STAMPS)})(?!\d)")
_SAMPLED_EXAMPLES = 4
_MOST_TRIALS = 32  # a longer list is data
_LIBRARY = re.compile(r"-packages/|/_watcher_job/")


def without_stamps(folder: str) -> str:
    """Returns the path with what changes at every launch taken out: times and random ids."""
    return _STAMP.sub("*", folder)


def same_folder(planned: Training, found: Training) -> bool:
    return without_stamps(planned.folder) == without_stamps(found.folder)


def differences(planned: Training, found: Training, *, has_siblings: bool) -> tuple[str, ...]:
    """Returns the names of what differs. `has_siblings`: other trainings use the folder too."""
    ignored = _UNSTEADY if planned.folder == found.folder and not has_siblings else ()
    names = [name for name, value in planned.traits.items() if found.traits.get(name) != value]
    if planned.place not in (None, found.place):
        names.append("place")
    return tuple(sorted(name for name in names if name not in ignored))


def numbers_in(settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns the settings that are numbers or choices. Free text often holds the time."""
    return {
        name: repr(value)
        for name, value in settings.items()
        if isinstance(value, (int, float, Enum)) and not name.startswith("_")
    }


def digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:16]


def model_digest(model: Any) -> str:
    """Sums up the model's layers and their settings, but not its weights."""
    weights = [(tuple(each.shape), each.requires_grad) for each in model.parameters()]
    dropout = [each.p for each in model.modules() if "Dropout" in type(each).__name__]
    adapters = getattr(model, "peft_config", None) or {}
    return digest([weights, dropout, [numbers_in(vars(each)) for each in adapters.values()]])


def data_digest(dataset: Any) -> str:
    """Sums up a few examples, and runs no code of the script's to get them."""
    if type(dataset).__module__ == "datasets.arrow_dataset":
        dataset = dataset.with_format("arrow")
    return digest(re.sub(r" at 0x\w+", "", repr(_sample(dataset, depth=3))))


def _sample(value: Any, depth: int) -> Any:
    is_array = bool(getattr(value, "shape", None)) and not hasattr(value, "iloc")
    if isinstance(value, (list, tuple, range)) or is_array:
        rows = {len(value) * n // _SAMPLED_EXAMPLES for n in range(_SAMPLED_EXAMPLES)}
        return [value[row] for row in sorted(rows) if row < len(value)]
    if hasattr(value, "iloc"):  # of pandas
        return value.iloc[:_SAMPLED_EXAMPLES]
    parts = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return [_sample(each, depth - 1) for each in islice(parts.values(), 20)] if depth else None


def is_one_of_several(rate: float) -> bool:
    """Returns whether the calling code lists this rate among others, as a sweep by a loop does."""
    frame: Any = sys._getframe(1)
    while frame:
        if not _LIBRARY.search(frame.f_code.co_filename):
            values = [*frame.f_code.co_consts, *frame.f_locals.values()]
            if any(_lists(each, rate, depth=3) for each in values):
                return True
        frame = frame.f_back
    return False


def _lists(value: Any, rate: float, depth: int) -> bool:
    """Returns whether a small container has the rate, and another in the same position."""
    parts = _parts(value) if depth else []
    columns = [parts] if type(value) is not dict else []
    columns += map(list, zip_longest(*map(_parts, parts)))
    rates = (set(each) for each in columns if all(type(x) in (int, float) for x in each))
    return any(rate in each and len(each) > 1 for each in rates) or any(
        _lists(each, rate, depth - 1) for each in parts
    )


def _parts(value: Any) -> list[Any]:
    if type(value) not in (list, tuple, dict) or len(value) > _MOST_TRIALS:
        return []
    return list(value.values() if type(value) is dict else value)


def current_trial() -> str | None:
    """Returns a name for the hyperparameter trial that this call is part of, if any."""
    frame: Any = sys._getframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("optuna.") and frame.f_code.co_name == "_run_trial":
            return f"optuna {getattr(frame.f_locals.get('trial'), 'number', '')}"
        if module.startswith(("ray.tune.", "hyperopt.", "skopt.")):
            return f"{module.partition('.')[0]} {os.getpid()}"
        frame = frame.f_back
    if os.environ.get("WANDB_SWEEP_ID"):
        return f"wandb {os.environ.get('WANDB_RUN_ID', '')}"
    return None
