"""Notes and errors for the user, without the start-up cost of the terminal library."""

import sys

from watcher.model.text import printable


def say(text: str) -> None:
    print(printable(text), file=sys.stderr)


def note(text: str) -> None:
    say(f"note: {text}")


def refuse(reason: str, code: int = 2) -> int:
    say(reason)
    return code
