"""Numbers as people and frameworks write them."""

import math
import re
from typing import Any

MAX_STEP = 2**62
SMALL = 2**53
# Patterns for NaN and infinity as Python's `json` and as `%f` write them.
NON_FINITE = (rb"NaN", rb"Infinity", rb"nan\b", rb"inf\b")
_CLOCK = re.compile(r"(?:(\d{1,6}+) days?, *)?(\d{1,9}+):(\d\d):(\d\d(?:\.\d+)?)")
_UNITS = re.compile(r"(?:(\d{1,6})d *)?(?:(\d{1,9})h *)?(?:(\d{1,9})m *)?(?:(\d+(?:\.\d+)?)s)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


def number(value: Any) -> float | None:
    """Return the number that a logged value stands for, which may be NaN or infinite."""
    kind = type(value)
    if kind is str and ":" in value:  # a clock, which is on every line of some logs
        return None
    if kind is float or (kind is int and -SMALL < value < SMALL):
        return value  # type: ignore[no-any-return]
    try:
        if kind is int:
            return float(value)
        if kind is str:
            text = value.strip().replace("\N{MINUS SIGN}", "-")
            return float(text.replace(",", "") if _GROUPED.fullmatch(text) else text)
    except OverflowError:
        return math.inf if value > 0 else -math.inf
    except ValueError:
        pass
    return None


def whole(value: Any) -> int | None:
    """Return the value as a step or a count, if it can be one."""
    if value is None or (type(value) is int and 0 <= value < SMALL):
        return value
    found = number(value)
    return round(found) if found is not None and 0 <= found < MAX_STEP else None


def amount(value: Any) -> float | None:
    """Return the value as a time or a size, if it can be one."""
    found = value if value is None or type(value) is float else number(value)
    return float(found) if found is not None and 0 <= found < 1e18 else None


def duration(text: str) -> float | None:
    """Return the seconds in `1 day, 2:03:04` or `1d 2h 3m 4s`."""
    match = _CLOCK.fullmatch(text := text.strip()) or _UNITS.fullmatch(text)
    if match is None or not text:
        return None
    days, hours, minutes, seconds = match.groups(0.0)
    return ((float(days) * 24.0 + float(hours)) * 60.0 + float(minutes)) * 60.0 + float(seconds)
