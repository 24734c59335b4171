"""Absolute paths and glob patterns, as text."""

import re
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile

WILDCARD = re.compile(r"[*?\[]")


def fixed_part(pattern: str) -> str:
    return "/" + "/".join(takewhile(lambda part: not WILDCARD.search(part), parts_of(pattern)))


def is_glob(pattern: str) -> bool:
    return bool(WILDCARD.search(pattern))


def is_under(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def matches(parts: Sequence[str], globs: Sequence[str]) -> bool:
    """Return whether the globs, one for each part of a path, match the whole of it."""
    return any(end == len(parts) for end, _ in prefixes_matching(globs, parts))


def prefixes_matching(
    globs: Sequence[str],
    parts: Sequence[str],
    stops: Callable[[int], bool] = lambda _: False,
    at: int = 0,
) -> Iterator[tuple[int, int]]:
    """Yield, for each way to match the parts from `at` on, its end and how many folders it names.

    `**` names up to one, and does not pass a part whose index `stops` it.
    """
    if not globs:
        yield at, 0
        return
    if globs[0] == "**":
        ends = [
            at,
            *(each + 1 for each in takewhile(lambda i: not stops(i), range(at, len(parts)))),
        ]
    else:
        fits = at < len(parts) and (parts[at] == globs[0] or fnmatchcase(parts[at], globs[0]))
        ends = [at + 1] if fits else []
    for end in ends:
        for last, named in prefixes_matching(globs[1:], parts, stops, end):
            yield last, named + (end > at)


def parts_of(path: str) -> list[str]:
    return [part for part in path.split("/") if part]
