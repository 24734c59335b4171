"""Opens a `trainer_state.json` in any form, and leaves its history unparsed until it is needed."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from watcher.files.content import TOO_DEEP, parse, parse_object, read_utf8
from watcher.files.errors import BadFile
from watcher.frameworks.trainer.outline import is_cut_short

_HISTORY = re.compile(rb'"log_history"\s*:\s*\[')
_HISTORY_END = re.compile(rb"\}\s*\]")
_BETWEEN_ROWS = re.compile(rb"\}\s*,(?=\s*\{)")
_PIECE_BYTES = 1024**2
_TRAILER_BYTES = 16384
_MAX_ATTEMPTS = 32
SKIPPED_TEXT = "skipped the text around the JSON"
_CUT_SHORT = "the JSON is cut short (still being written, or truncated)"


class Fingerprint(Struct, frozen=True, array_like=True):
    """The length and digest of the text of a history, up to the end of its last row."""

    length: int = 0
    digest: int = xxh3_64_intdigest(b"")


class StateFile:
    """A state file's header, and the text of its history."""

    def __init__(
        self, header: dict[str, Any], history: memoryview, note: str | None = None, line: int = 1
    ) -> None:
        self.header = header  # empty for a bare list of rows
        self.note = note
        self._line = line  # of the file, where the history starts
        self._history = history  # the text between the brackets
        self.fingerprint = Fingerprint(len(history), xxh3_64_intdigest(history))
        self._entries: list[Any] | None = None

    def continues(self, earlier: Fingerprint) -> bool:
        if earlier.length >= len(self._history):
            return earlier == self.fingerprint
        return xxh3_64_intdigest(self._history[: earlier.length]) == earlier.digest

    def repeats(self, earlier: "StateFile") -> bool:
        """Return whether this history starts with that one, however each is laid out."""
        if self.continues(earlier.fingerprint):
            return True
        if self._history[:16] == earlier._history[:16]:
            return False
        try:
            entries = earlier.entries()
            return repr(self.entries()[: len(entries)]) == repr(entries)  # NaN equals no NaN
        except BadFile:
            return False

    def last_entry(self) -> dict[str, Any]:
        """Return the last row, or an empty one if it has nested fields."""
        end = bytes(self._history[-_TRAILER_BYTES:])
        return parse_object(end[end.rfind(b"{") :]) or {}

    def entries(self, after: int = 0) -> list[Any]:
        """Return the rows, or those past the length of a fingerprint that the history continues."""
        if after:
            try:  # the zero stands for the rows before
                return _parse_list(b"".join((b"[0", self._history[after:], b"]")), lambda: 1)[1:]
            except BadFile:
                self.entries()  # raises with the true line
                raise
        if self._entries is None:
            with _within_memory():
                self._entries = self._parse_in_pieces()
        return self._entries

    def _parse_in_pieces(self) -> list[Any]:
        """Parse the history a piece at a time, so that its text is never held twice."""
        history, start = self._history, 0
        entries: list[Any] = []
        with suppress(ValueError):  # it is damaged, or that was no place between two rows
            while gap := _BETWEEN_ROWS.search(history, start + _PIECE_BYTES):
                piece = b"".join((b"[", history[start : gap.end() - 1], b"]"))
                entries += parse(piece)
                start = gap.end()
        rest = b"".join((b"[", history[start:], b"]"))
        entries += _parse_list(rest, lambda: self._line + bytes(history[:start]).count(b"\n"))
        return entries


def open_state(path: str) -> StateFile:
    """Open a state file. Raises BadFile or OSError; damage to its rows shows only in `entries`."""
    if is_cut_short(path, os.stat(path).st_size):
        raise BadFile(_CUT_SHORT)
    with _within_memory():
        data = read_utf8(path)
        return _split(data) or _salvage(data)


@contextmanager
def _within_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise BadFile("too large for the memory that watcher may use; raise the limit") from None


def _split(data: bytes) -> StateFile | None:
    """Parse only what is around the history, which also proves that the file is whole."""
    opening = _HISTORY.search(data)
    if opening is None:
        return None
    start = opening.end()
    closings = _HISTORY_END.finditer(data, max(start, len(data) - _TRAILER_BYTES))
    # The first that fits: a later one would belong to another list.
    for end in [closing.start() + 1 for closing in closings][-_MAX_ATTEMPTS:]:
        header = parse_object(data[:start] + data[end:])
        if header is not None and header.get("log_history") == []:
            return StateFile(
                header, memoryview(data)[start:end], line=data.count(b"\n", 0, start) + 1
            )
    return None


def _salvage(data: bytes) -> StateFile:
    if not data or data.isspace():
        raise BadFile("the file is empty")
    note = None
    header: dict[str, Any]
    try:
        document = parse(data)
    except ValueError as error:
        document, note = _embedded(data, error)
    if isinstance(document, list):
        if not any(isinstance(entry, dict) and entry for entry in document):
            raise BadFile("the list holds no logged rows")
        header, entries = {}, document
    elif not isinstance(document, dict) or "log_history" not in document:
        raise BadFile("not a Trainer state: it has no log_history")
    elif not isinstance(entries := document["log_history"], list):
        raise BadFile("log_history is not a list")
    else:
        header = document | {"log_history": []}
    state = StateFile(header, memoryview(json.dumps(entries).encode())[1:-1], note)
    state._entries = entries
    return state


def _embedded(data: bytes, error: ValueError) -> tuple[Any, str | None]:
    """Return the state inside other text, or inside JSON that only a lenient parser takes."""
    if "recursion limit" in str(error):
        raise BadFile(TOO_DEEP)
    if str(error).startswith("EOF"):
        raise BadFile(_CUT_SHORT)
    text = data.decode(errors="replace")
    # Where there is a whole state, its list of rows alone must not pass for it.
    named = re.search(r'"log_history"\s*:', text)
    starts = re.compile(r'\{\s*"' if named else r'\[\s*\{\s*"')
    failure = None
    for attempt, start in enumerate(starts.finditer(text, 0, named.end() if named else len(text))):
        if attempt == _MAX_ATTEMPTS or (failure and start.start() < failure.pos and not named):
            break
        try:
            document, end = json.JSONDecoder(strict=False).raw_decode(text, start.start())
        except json.JSONDecodeError as found:
            failure = max(failure or found, found, key=lambda each: each.pos)
            continue
        except RecursionError:
            raise BadFile(TOO_DEEP) from None
        except ValueError:
            break
        if not named or "log_history" in document:
            around = text[: start.start()].strip() or text[end:].strip()
            return document, SKIPPED_TEXT if around else None
    if failure is None:
        raise BadFile(f"not JSON ({error})")
    if failure.msg.startswith("Unterminated") or not text[failure.pos :].strip("\0 \r\n"):
        raise BadFile(_CUT_SHORT)
    raise BadFile(f"not valid JSON at line {failure.lineno}, column {failure.colno}")


def _parse_list(data: bytes, first_line: Callable[[], int]) -> list[Any]:
    try:
        return list(parse(data))
    except ValueError as error:
        if "recursion limit" in str(error):
            raise BadFile(TOO_DEEP) from None
    try:  # text in another encoding, or with half of a surrogate pair
        return list(json.loads(data.decode(errors="replace"), strict=False))
    except json.JSONDecodeError as error:
        raise BadFile(f"not valid JSON at line {first_line() + error.lineno - 1}") from None
    except RecursionError:
        raise BadFile(TOO_DEEP) from None
    except ValueError:
        raise BadFile("holds a number with thousands of digits") from None
