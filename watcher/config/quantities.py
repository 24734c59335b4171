"""Numbers, durations and sizes as people type them. Each parser gives `None` for other text."""

import re
from collections.abc import Callable
from typing import NamedTuple

SWITCHES = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}

_NUMBER = r"(?:\d[\d_]{0,30}(?:\.\d{0,30})?|\.\d{1,30})(?:e[+-]?\d{1,2})?"
_SECONDS = {
    name: seconds
    for seconds, names in (
        (0.001, "ms"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
        (7 * 86400, "w week weeks"),
    )
    for name in names.split()
}
_LONGEST = 10 * 365 * 86400  # timers overflow somewhere beyond


def number(text: str) -> float | None:
    match = re.fullmatch(f"[+-]?{_NUMBER}", text.strip().lower())
    return float(match[0].replace("_", "")) if match else None


def count(text: str) -> int | None:
    value = number(text)
    return int(value) if value is not None and value.is_integer() and value < 1e9 else None


def duration(text: str) -> float | None:
    """Return the seconds. A bare number is seconds already."""
    total = number(text)
    if total is None:
        part = rf"({_NUMBER})\s*([a-z]+)\s*"
        parts = re.findall(part, text.lower())
        if not parts or re.sub(part, "", text.lower()) or any(u not in _SECONDS for _, u in parts):
            return None
        total = sum(float(amount.replace("_", "")) * _SECONDS[unit] for amount, unit in parts)
    return total if total <= _LONGEST else None


def size(text: str) -> float | None:
    """Return the bytes. GB means GiB, as it does on a GPU's label and to Slurm."""
    if match := re.fullmatch(rf"({_NUMBER})\s*([kmgt])i?b?", text.lower()):
        return float(match[1].replace("_", "")) * (1 << 10 * ("kmgt".index(match[2]) + 1))
    value = number(text.lower().removesuffix("b"))
    return value if value is not None and value >= 1 << 20 else None  # `80` is never 80 bytes


def fraction(text: str) -> float | None:
    value = number(text.removesuffix("%"))
    return value / 100 if value is not None and text.endswith("%") else value


class Unit(NamedTuple):
    parse: Callable[[str], float | None]
    expected: str
    pattern: str  # for the JSON Schema


_AMOUNT = r"[0-9.][0-9._]*([eE][+-]?[0-9]+)?"
UNITS = {
    "count": Unit(count, "a whole number, 1 or more", _AMOUNT),
    "duration": Unit(
        duration,
        "a duration above zero, such as 30s, 10 min or 1h30m",
        rf"{_AMOUNT}|({_AMOUNT} *[smhdwSMHDW][a-zA-Z]* *)+",
    ),
    "size": Unit(size, "a size with a unit, such as 80GiB", rf"{_AMOUNT} *([kmgtKMGT][iI]?)?[bB]?"),
    "fraction": Unit(
        fraction, "a share above 0 and up to 100%, such as 90% or 0.9", rf"{_AMOUNT} *%?"
    ),
}
