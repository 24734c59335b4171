"""The numbers in one line of any trainer's log."""

from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from watcher.model.text import printable
from watcher.sources.dialects import IGNORED, STEPS, WALL_CLOCKS, plain
from watcher.sources.values import duration, number


def flat_numbers(entry: dict[str, Any], prefix: str = "") -> dict[str, float]:
    """Nested ones are named `outer/inner`. Null and text mean absent."""
    values: dict[str, float] = {}
    for key, value in entry.items():
        name = _name(prefix + key)
        if type(value) is list and len(value) == 1:
            value = value[0]
        if not name:
            continue
        if (found := number(value)) is not None:
            values[name] = found
        elif type(value) is dict:
            values |= flat_numbers(value, f"{name}/")
        elif type(value) is str:
            values |= _from_text(name, value)
    return values


@lru_cache(maxsize=4096)
def _name(key: str) -> str:
    return "" if IGNORED.search(key) else printable(key)


def _from_text(name: str, text: str) -> dict[str, float]:
    meaning = plain(name)
    if meaning in STEPS:  # Megatron-SWIFT's "17/200"
        parts = zip((name, "max_steps"), map(number, text.split("/")), strict=False)
        return {part: figure for part, figure in parts if figure is not None}
    if meaning == "elapsed_time" and (seconds := duration(text)) is not None:
        return {name: seconds}
    if meaning in WALL_CLOCKS:
        with suppress(ValueError, OverflowError):
            when = datetime.fromisoformat(text)
            return {name: when.replace(tzinfo=when.tzinfo or UTC).timestamp()}
    return {}
