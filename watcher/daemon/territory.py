"""Which watched path a run belongs to, and what it is called."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import takewhile

from watcher.settings import Watch

_GLOB = re.compile(r"[*?\[]")
_NAME_PARTS = 3


def watch_for(path: str, watches: Sequence[Watch]) -> Watch | None:
    """The most specific of those that cover the path."""
    covering = [watch for watch in watches if _covers(watch.path, path)]
    return max(covering, key=_specificity, default=None)


def name_of(path: str, pattern: str) -> str:
    """The run's path below the fixed part of what is watched."""
    parts = _parts(path)
    fixed = _parts(fixed_part(pattern))
    below = parts[len(fixed) :] if parts[: len(fixed)] == fixed else []
    return "/".join(below[-_NAME_PARTS:]) or os.path.basename(path) or path


def fixed_part(pattern: str) -> str:
    return "/" + "/".join(takewhile(lambda part: not _GLOB.search(part), _parts(pattern)))


def is_glob(pattern: str) -> bool:
    return bool(_GLOB.search(pattern))


def is_under(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def _covers(pattern: str, path: str) -> bool:
    wanted, parts = _parts(pattern), _parts(path)
    pairs = zip(parts, wanted, strict=False)
    return len(parts) >= len(wanted) and all(a == b or fnmatchcase(a, b) for a, b in pairs)


def _specificity(watch: Watch) -> tuple[int, int]:
    return len(_parts(watch.path)), -len(_GLOB.findall(watch.path))


def _parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part]
