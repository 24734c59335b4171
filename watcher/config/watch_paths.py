"""Which watched path a run belongs to, and what it is called."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from operator import itemgetter

from watcher.model.paths import WILDCARD, fixed_part, parts_of
from watcher.settings import Watch


def watch_for(path: str, watches: Sequence[Watch]) -> Watch | None:
    """Of those that cover the path, the one that names the deepest folder most exactly."""
    parts = parts_of(path)
    covering = [
        ((depth, -len(WILDCARD.findall(watch.path))), watch)
        for watch in watches
        if (depth := _depth(parts_of(watch.path), parts)) is not None
    ]
    return max(covering, key=itemgetter(0))[1] if covering else None


def name_of(path: str, pattern: str) -> str:
    """The run's path below the fixed part of what is watched."""
    parts = parts_of(path)
    fixed = parts_of(fixed_part(pattern))
    below = parts[len(fixed) :] if parts[: len(fixed)] == fixed else []
    return "/".join(below) or os.path.basename(path) or path


def _depth(globs: list[str], parts: list[str]) -> int | None:
    """How few of a path's first parts match the globs. `**` is any number of them."""
    for at, glob in enumerate(globs):
        if glob == "**":
            for start in range(at, len(parts) + 1):
                if (rest := _depth(globs[at + 1 :], parts[start:])) is not None:
                    return start + rest
            return None
        if at == len(parts) or not (parts[at] == glob or fnmatchcase(parts[at], glob)):
            return None
    return len(globs)
