"""What is wrong with a config file, in words that give no secret away."""

import difflib
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from watcher.model.text import printable


class Problem(NamedTuple):
    line: int | None  # None: the file as a whole
    text: str  # what, and the fix; never a secret


class ConfigError(Exception):
    """A config cannot be used. The text has a line for each problem, in the order of the file."""

    def __init__(self, file: str, problems: Iterable[Problem]) -> None:
        self.problems = sorted(dict.fromkeys(problems), key=lambda problem: problem.line or 0)
        self.lines = [
            printable(f"{file}:{line}: {text}" if line else f"{file}: {text}")
            for line, text in self.problems
        ]
        super().__init__("\n".join(self.lines))


# No URL fits this, nor does a token of the usual length.
_HARMLESS = re.compile(r"[\w .,%+-]{1,30}|\$\{\w+\}")


def is_harmless(text: str) -> bool:
    return _HARMLESS.fullmatch(text) is not None


def quoted(text: str, otherwise: str = "this") -> str:
    """Return the text in backticks if it is short and plain, since a URL may be pasted anywhere."""
    return f"`{text}`" if is_harmless(text) else otherwise


def closest(word: str, known: Collection[str]) -> str | None:
    word = word.lower()
    matches = difflib.get_close_matches(word, known, n=1)
    return next(iter(matches or [name for name in known if len(word) > 2 and word in name]), None)


def suggestion(word: str, known: Collection[str]) -> str:
    match = closest(word, known)
    return f"did you mean `{match}`?" if match else f"use one of: {', '.join(known)}"
