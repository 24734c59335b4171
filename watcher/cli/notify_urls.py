"""Takes in the URLs of `--notify`, which are secrets, and keeps them out of sight."""

import argparse
import os
import re
from collections.abc import Iterator
from contextlib import suppress

VARIABLE = "WATCHER_NOTIFY"
_URL = re.compile(r"(\w[\w+.-]*://)[^\n]*|hooks\.slack\.com/[^\n]*")
_ARGUMENTS_FIELD = 48  # of /proc/PID/stat: the address at which the command line is kept


def take(args: argparse.Namespace) -> None:
    """Add the environment's URLs to `args.notify`, and hide them all from other processes."""
    given = getattr(args, "notify", [])
    _blank_in_command_line([url for url in given if url.strip()])
    args.notify = [*given, *os.environ.pop(VARIABLE, "").split()]


def masked(text: str) -> str:
    """Return the text with each URL cut after its scheme."""
    return _URL.sub(r"\1...", text)


def misplaced(args: argparse.Namespace) -> str | None:
    """Return, masked, a URL that was taken for a path or a program, where errors would quote it."""
    return next((masked(word) for word in _other_words(args) if _URL.search(word)), None)


def _other_words(args: argparse.Namespace) -> Iterator[str]:
    for name, value in vars(args).items():
        if name == "job":
            yield from [word for word in value if word != "--"][:1]
        elif name not in ("notify", "resume_with", "http"):
            words = value if isinstance(value, list) else [value]
            yield from (word for word in words if isinstance(word, str))


def _blank_in_command_line(urls: list[str]) -> None:
    """Overwrite the URLs where `ps` reads them. Python works from a copy of its arguments."""
    if not urls:
        return
    with suppress(OSError), open("/proc/self/mem", "r+b", buffering=0) as memory:
        with open("/proc/self/stat", "rb") as stat:
            fields = stat.read().rpartition(b")")[2].split()  # from the third on
        start, end = map(int, fields[_ARGUMENTS_FIELD - 3 :][:2])
        line = os.pread(memory.fileno(), end - start, start)
        for url in sorted(map(os.fsencode, urls), key=len, reverse=True):
            line = line.replace(url, b"*" * len(url))
        os.pwrite(memory.fileno(), line, start)
