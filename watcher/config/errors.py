"""What is wrong with a config file."""

from collections.abc import Iterable
from typing import NamedTuple

from watcher.model.text import printable


class Problem(NamedTuple):
    line: int | None  # None: the file as a whole
    text: str  # what, and the fix; never a secret


class ConfigError(Exception):
    """Reads as every problem, one a line, in the order of the file."""

    def __init__(self, file: str, problems: Iterable[Problem]) -> None:
        self.problems = sorted(dict.fromkeys(problems), key=lambda problem: problem.line or 0)
        super().__init__(
            "\n".join(
                printable(f"{file}:{line}: {text}" if line else f"{file}: {text}")
                for line, text in self.problems
            )
        )
