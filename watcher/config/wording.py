"""Quoting the user's text in an error without giving a secret away."""

import difflib
import re
from collections.abc import Collection

# No URL fits this, nor does a token of the usual length.
_HARMLESS = re.compile(r"[\w .,%+-]{1,30}|\$\{\w+\}")


def is_harmless(text: str) -> bool:
    return _HARMLESS.fullmatch(text) is not None


def quoted(text: str, otherwise: str = "this") -> str:
    """A URL can be pasted anywhere by mistake, so only short plain words are repeated."""
    return f"`{text}`" if is_harmless(text) else otherwise


def closest(word: str, known: Collection[str]) -> str | None:
    word = word.lower()
    matches = difflib.get_close_matches(word, known, n=1)
    return next(iter(matches or [name for name in known if len(word) > 2 and word in name]), None)


def suggestion(word: str, known: Collection[str]) -> str:
    match = closest(word, known)
    return f"did you mean `{match}`?" if match else f"use one of: {', '.join(known)}"
