"""Absolute paths and glob patterns, as text."""

import re
from itertools import takewhile

WILDCARD = re.compile(r"[*?\[]")


def fixed_part(pattern: str) -> str:
    return "/" + "/".join(takewhile(lambda part: not WILDCARD.search(part), parts_of(pattern)))


def is_glob(pattern: str) -> bool:
    return bool(WILDCARD.search(pattern))


def is_under(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def parts_of(path: str) -> list[str]:
    return [part for part in path.split("/") if part]
