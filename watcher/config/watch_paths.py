"""Which watched path a run belongs to, and what it is called."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase

from watcher.model.paths import WILDCARD, fixed_part, parts_of
from watcher.settings import Watch


def watch_for(path: str, watches: Sequence[Watch]) -> Watch | None:
    """The most specific of those that cover the path."""
    covering = [watch for watch in watches if _covers(watch.path, path)]
    return max(covering, key=_specificity, default=None)


def name_of(path: str, pattern: str) -> str:
    """The run's path below the fixed part of what is watched."""
    parts = parts_of(path)
    fixed = parts_of(fixed_part(pattern))
    below = parts[len(fixed) :] if parts[: len(fixed)] == fixed else []
    return "/".join(below) or os.path.basename(path) or path


def _covers(pattern: str, path: str) -> bool:
    wanted, parts = parts_of(pattern), parts_of(path)
    pairs = zip(parts, wanted, strict=False)
    return len(parts) >= len(wanted) and all(a == b or fnmatchcase(a, b) for a, b in pairs)


def _specificity(watch: Watch) -> tuple[int, int]:
    return len(parts_of(watch.path)), -len(WILDCARD.findall(watch.path))
