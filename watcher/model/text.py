"""Numbers, times and names as people read them."""

import math
import os
import shlex
from collections.abc import Sequence

from watcher.model.rows import GIB

_BARS = "▁▂▃▄▅▆▇█"
_NOT_FINITE = "\N{MULTIPLICATION SIGN}"
_JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"


def number(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "Infinity" if value > 0 else "-Infinity"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def size(count: float) -> str:
    return f"{count / GIB:,.1f} GiB" if count >= GIB else f"{count / 1024**2:,.1f} MiB"


def duration(seconds: float) -> str:
    """Word a time in its two largest units, such as `45s`, `3m 20s` or `2d 4h`."""
    whole = max(0, round(seconds))
    for large, large_unit, small, small_unit in (
        (86400, "d", 3600, "h"),
        (3600, "h", 60, "m"),
        (60, "m", 1, "s"),
    ):
        if whole >= large:
            rest = whole % large // small
            return f"{whole // large}{large_unit}" + (f" {rest}{small_unit}" if rest else "")
    return f"{whole}s"


def printable(text: str) -> str:
    """Escape the text into one line that any terminal, mail server or database takes."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or _is_spelling(char, text[index - 1 : index]) else _escape(char)
        for index, char in enumerate(text)
    )


def _is_spelling(char: str, before: str) -> bool:
    """Return whether an invisible character shapes a word or an emoji, and hides nothing."""
    if char in _JOINERS or "\U000e0020" <= char <= "\U000e007f":
        return not before.isascii()
    return char == "\N{IDEOGRAPHIC SPACE}"


def _escape(char: str) -> str:
    if "\udc80" <= char <= "\udcff":  # how Python carries an undecodable byte of a file name
        return f"\\x{ord(char) - 0xDC00:02x}"
    return char.encode("unicode_escape").decode()


def command_line(*words: str) -> str:
    """Return a printable line from which any POSIX shell gets exactly these words."""
    return " ".join(map(_shell_word, words))


def _shell_word(word: str) -> str:
    if printable(word) == word:
        return shlex.quote(word)
    spelled = "".join(
        char
        if char.isprintable() and char not in "%\\'" and (index or char != "-")
        else "".join(f"\\{byte:03o}" for byte in os.fsencode(char))
        for index, char in enumerate(word)
    )
    return f"\"$(printf '{spelled}')\""


def resume_argument(path: str, name: str = "resume_from_checkpoint") -> str:
    """Return a Python argument that gives exactly this path, whatever characters it holds."""
    literal = "".join(
        char
        if (char.isprintable() and char != "\\") or _is_spelling(char, path[index - 1 : index])
        else char.encode("unicode_escape").decode()
        for index, char in enumerate(path)
    ).replace('"', '\\"')
    return f'{name}="{literal}"'


def sparkline(values: Sequence[float], width: int = 24) -> str:
    """Draw the values as bars. Each is the highest that it covers, so that a spike shows."""
    count = min(width, len(values))
    groups = [
        values[i * len(values) // count : (i + 1) * len(values) // count] for i in range(count)
    ]
    peaks = [max(group) if all(map(math.isfinite, group)) else None for group in groups]
    finite = [peak for peak in peaks if peak is not None]
    low, high = min(finite, default=0.0), max(finite, default=0.0)
    spread = high / 2 - low / 2 or 1.0  # halves cannot overflow
    return "".join(
        _NOT_FINITE if peak is None else _BARS[round((peak / 2 - low / 2) / spread * 7)]
        for peak in peaks
    )
