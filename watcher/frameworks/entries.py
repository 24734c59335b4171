"""Picks out the numbers in one logged entry. Null and text mean absent."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from math import hypot
from typing import Any

from watcher.files.values import SMALL, duration, number, whole
from watcher.frameworks import dialects
from watcher.model.text import printable

_are_number_types = frozenset({int, float}).issuperset


def are_modest_numbers(figures: Collection[Any]) -> bool:
    """Return whether all can be used as they are, which spares nearly every row a copy."""
    try:
        return _are_number_types(map(type, figures)) and hypot(*figures) < SMALL
    except OverflowError:
        return False


def numbers_of(entry: dict[str, Any]) -> tuple[dict[str, float], dict[str, float]]:
    """Return the numbers in a Trainer's entry, and those one level down as `outer/inner`."""
    own: dict[str, float] = {}
    nested: dict[str, float] = {}
    if not "".join(entry).isprintable():
        entry = {printable(key): value for key, value in entry.items()}
    for name, value in entry.items():
        kind = type(value)
        if kind is float or (kind is int and abs(value) < SMALL):  # as `number`, but quicker
            own[name] = value
            continue
        if kind is not str and kind in (dict, list) and len(value) == 1:  # as {"accuracy": 0.9}
            (value,) = value.values() if kind is dict else value
            kind = type(value)
        found = duration(value) if kind is str and name in dialects.DURATIONS else None
        if found is not None or (found := number(value)) is not None:
            own[name] = found
        elif kind is dict:
            for inner, item in value.items():
                if (found := number(item)) is not None:
                    nested[f"{name}/{printable(inner)}"] = found
        elif kind is str and name == dialects.STEP_OF_TOTAL:
            own |= _step_and_total("global_step", value)
    return own, nested


def flat_numbers(entry: dict[str, Any], prefix: str = "") -> dict[str, float]:
    """Return the numbers in any other entry, with nested ones named `outer/inner`."""
    if not prefix and are_modest_numbers(entry.values()) and _keep_their_names(*entry):
        return entry
    values: dict[str, float] = {}
    for key, value in entry.items():
        if not (name := _name(prefix + key)):
            continue
        kind = type(value)
        if kind is float or (kind is int and -SMALL < value < SMALL):  # as `number`, but quicker
            values[name] = value
            continue
        if kind is list and len(value) == 1:
            value = value[0]
        if (found := number(value)) is not None:
            values[name] = found
        elif type(value) is dict:
            values |= flat_numbers(value, f"{name}/")
        elif type(value) is str:
            values |= _from_text(name, value)
    return values


@lru_cache(maxsize=64)
def _keep_their_names(*keys: str) -> bool:
    return all(key and _name(key) == key for key in keys)


@lru_cache(maxsize=4096)
def _name(key: str) -> str:
    return "" if dialects.IGNORED.search(key) else printable(key)


def _from_text(name: str, text: str) -> dict[str, float]:
    meaning = dialects.plain(name)
    if meaning in dialects.STEPS:  # Megatron-SWIFT's "17/200"
        return _step_and_total(name, text)
    if meaning in dialects.DURATIONS and (seconds := duration(text)) is not None:
        return {name: seconds}
    if meaning in dialects.WALL_CLOCKS:
        with suppress(ValueError, OverflowError):
            when = datetime.fromisoformat(text)
            return {name: when.replace(tzinfo=when.tzinfo or UTC).timestamp()}
    return {}


def _step_and_total(name: str, text: str) -> dict[str, float]:
    parts = zip((name, "max_steps"), map(number, text.split("/")), strict=False)
    return {part: figure for part, figure in parts if figure is not None}


def step_of(
    values: Mapping[str, float], names: Iterable[str] = dialects.TRAINER_STEPS
) -> int | None:
    for name in names:
        if name in values and (step := whole(values[name])) is not None:
            return step
    return None
