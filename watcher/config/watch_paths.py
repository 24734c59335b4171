"""Which watched path a run belongs to, and what it is called."""

import os
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from operator import itemgetter

from watcher.files.names import SKIPPED
from watcher.model.paths import WILDCARD, fixed_part, parts_of
from watcher.settings import Watch


def watch_for(
    path: str, watches: Sequence[Watch], is_link: Callable[[str], bool] = os.path.islink
) -> Watch | None:
    """Of those that cover the path, the one that names the most folders, most exactly."""
    parts = parts_of(path)
    covering = [
        ((named, -len(WILDCARD.findall(watch.path))), watch)
        for watch in watches
        for named in _matches(parts_of(watch.path), parts, 0, is_link)
    ]
    return max(covering, key=itemgetter(0))[1] if covering else None


def name_of(path: str, pattern: str) -> str:
    """The run's path below the fixed part of what is watched."""
    parts = parts_of(path)
    fixed = parts_of(fixed_part(pattern))
    below = parts[len(fixed) :] if parts[: len(fixed)] == fixed else []
    return "/".join(below) or os.path.basename(path) or path


def _matches(
    globs: list[str], parts: list[str], at: int, is_link: Callable[[str], bool]
) -> Iterator[int]:
    """For each way to match the parts from `at`, how many folders it names. `**` names up to one.

    `**` stops where a sweep's does, or a run would be left to a path that never finds it.
    """
    if not globs or globs == ["**"]:
        yield int(bool(globs) and at < len(parts))
    elif globs[0] == "**":
        for end in range(at, len(parts)):
            yield from ((end > at) + n for n in _matches(globs[1:], parts, end, is_link))
            if parts[end] in SKIPPED or is_link(os.path.join("/", *parts[: end + 1])):
                break
    elif at < len(parts) and (parts[at] == globs[0] or fnmatchcase(parts[at], globs[0])):
        yield from (1 + n for n in _matches(globs[1:], parts, at + 1, is_link))
