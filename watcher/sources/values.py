"""Numbers as people and frameworks write them."""

import math
import re
from typing import Any

from watcher.model.text import printable

MAX_STEP = 2**62
SMALL = 2**53
_CLOCK = re.compile(r"(?:(\d{1,6}) days?, *)?(\d{1,9}):(\d\d):(\d\d(?:\.\d+)?)")
_UNITS = re.compile(r"(?:(\d{1,6})d *)?(?:(\d{1,9})h *)?(?:(\d{1,9})m *)?(?:(\d+(?:\.\d+)?)s)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


def number(value: Any) -> float | None:
    kind = type(value)
    if kind is float or (kind is int and -SMALL < value < SMALL):
        return value  # type: ignore[no-any-return]
    try:
        if kind is int:
            return float(value)
        if kind is str and ":" not in value:  # a clock, which is on every line of some logs
            text = value.strip().replace("\N{MINUS SIGN}", "-")
            return float(text.replace(",", "") if _GROUPED.fullmatch(text) else text)
    except OverflowError:
        return math.inf if value > 0 else -math.inf
    except ValueError:
        pass
    return None


def whole(value: Any) -> int | None:
    """A step or a count."""
    found = number(value)
    return round(found) if found is not None and 0 <= found < MAX_STEP else None


def amount(value: Any) -> float | None:
    """A time or a size."""
    found = number(value)
    return float(found) if found is not None and 0 <= found < 1e18 else None


def duration(text: str) -> float | None:
    """Seconds in `1 day, 2:03:04` or `1d 2h 3m 4s`."""
    match = _CLOCK.fullmatch(text.strip()) or _UNITS.fullmatch(text.strip())
    if match is None or not any(match.groups()):
        return None
    days, hours, minutes, seconds = map(float, match.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def numbers_of(entry: dict[str, Any]) -> tuple[dict[str, float], dict[str, float]]:
    """An entry's own numbers, and those one level down as `outer/inner`. Null means absent."""
    own: dict[str, float] = {}
    nested: dict[str, float] = {}
    for key, value in entry.items():
        name = key if key.isprintable() else printable(key)
        kind = type(value)
        if kind is float or (kind is int and -SMALL < value < SMALL):  # as `number`, but quicker
            own[name] = value
            continue
        if kind in (dict, list) and len(value) == 1:  # such as {"accuracy": 0.9}
            (value,) = value.values() if isinstance(value, dict) else value
        found = number(value)
        if found is None and name == "elapsed_time" and isinstance(value, str):
            found = duration(value)
        if found is not None:
            own[name] = found
        elif name == "global_step/max_steps" and isinstance(value, str):  # ms-swift's "17/124"
            parts = zip(name.split("/"), map(number, value.split("/")), strict=False)
            own.update({part: figure for part, figure in parts if figure is not None})
        elif isinstance(value, dict):
            for inner, item in value.items():
                if (found := number(item)) is not None:
                    nested[f"{name}/{printable(inner)}"] = found
    return own, nested
