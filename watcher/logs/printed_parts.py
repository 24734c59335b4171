"""Splits a printed line into its numbers and the text between them."""

import re
from collections.abc import Callable
from itertools import accumulate, pairwise, starmap
from operator import itemgetter

Parts = tuple[bytes, ...]  # of a line: text and numbers by turns

# A digit that ends a name, as in `top1`, is part of it. The sign stays with the text before.
_DIGITS = (
    rb"\d(?:(?<![A-Za-z_@\d].)|(?<=(?:poch|[Ss]tep|[Ii]ter|atch).))"
    rb"\d*+(?:,\d{3}(?!\d))*+(?:\.\d*+|,\d++(?![^\s;]))?+(?:[eE][-+]?\d++)?+"
)
_FINITE_NUMBERS = re.compile(b"(%s)" % _DIGITS)
_NUMBERS = re.compile(rb"(%s|(?<![\w.])(?i:nan|inf(?:inity)?)(?![\w]))" % _DIGITS)
_NAN, _INFINITY = re.compile(rb"nan\b"), re.compile(rb"inf(?:inity)?\b")
_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_MOST_LAYOUTS, _LONGEST_LAYOUT = 512, 600

# By a line's layout, which is the line with every digit a zero: what cuts it into its parts.
# That is `None` until a layout has come twice, since lines of many unrounded numbers never repeat.
_cutters: dict[bytes, Callable[[bytes], Parts] | None] = {}


def parts_of(line: bytes) -> Parts:
    """Return the line's parts. Lines that differ only in their digits are searched just twice."""
    layout = line.translate(_ZEROS)
    if cut := _cutters.get(layout):
        return cut(line)
    lowered = line.lower()
    is_finite = not (_NAN.search(lowered) or _INFINITY.search(lowered))
    parts = tuple((_FINITE_NUMBERS if is_finite else _NUMBERS).split(line))
    if len(_cutters) >= _MOST_LAYOUTS:
        _cutters.clear()
    if len(line) <= _LONGEST_LAYOUT:
        _cutters[layout] = _cutter(parts) if layout in _cutters else None
    return parts


def _cutter(parts: Parts) -> Callable[[bytes], Parts]:
    if len(parts) == 1:
        return lambda line: (line,)
    return itemgetter(*starmap(slice, pairwise(accumulate(map(len, parts), initial=0))))
