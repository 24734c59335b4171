"""The table of log formats. A new format is one module with a `Format`, and a line in `FORMATS`."""

import re
from contextlib import suppress
from typing import TYPE_CHECKING, TypeAlias, Union

from watcher.files.errors import BadFile
from watcher.files.run_files import Stamp
from watcher.logs.base import Format
from watcher.logs.callback_log import CallbackFormat
from watcher.logs.csv_log import CsvFormat
from watcher.logs.cursor import LogCursor
from watcher.logs.json_lines import JsonLinesFormat, is_json_document
from watcher.logs.tensorboard import EventFormat

# Of a run's logs, the first in this order leads and the others add to its rows.
FORMATS: tuple[Format, ...] = (
    CallbackFormat(),
    _USUAL := JsonLinesFormat(),
    EventFormat(),
    CsvFormat(),
)

if TYPE_CHECKING:
    AnyCursor: TypeAlias = LogCursor
else:  # a cached cursor comes back as the class that its format gave it
    AnyCursor = Union[LogCursor, *(each.parser.cursor_class for each in FORMATS)]

RUN_NAMES = {name: each for each in FORMATS for name in each.run_names}
_NAMES = re.compile("|".join(f"(?P<f{n}>{f.names})" for n, f in enumerate(FORMATS) if f.names))
# Separate patterns that begin with plain letters are several times faster than one of them all.
_URGENT = {each: [re.compile(pattern) for pattern in each.urgent] for each in FORMATS}


def format_named(name: str) -> Format | None:
    """Return the format that looks for files of this name, if any does."""
    match = _NAMES.fullmatch(name)
    return FORMATS[int(match.lastgroup[1:])] if match and match.lastgroup else RUN_NAMES.get(name)


def is_log_name(name: str) -> bool:
    return format_named(name) is not None


def format_of(path: str) -> Format:
    """Return the format of a log, going by its name and then by its first bytes."""
    if named := _by_name(path):
        return named
    for each in FORMATS:
        with suppress(BadFile, OSError):  # reading the log reports it
            if each.recognizes(path):
                return each
    return _USUAL


def is_log(path: str) -> bool:
    """Return whether a file that the user names is a log, rather than a Trainer's state."""
    found = format_of(path)
    try:
        is_document = is_json_document(path) if found.is_text else False
    except (BadFile, OSError):
        return False
    if is_document is None:
        return found is not _USUAL or path.endswith((".jsonl", ".ndjson"))
    return not is_document


def log_stamp(path: str) -> Stamp | None:
    """Return a stamp that changes whenever the log does, or `None` if the log is gone."""
    return (_by_name(path) or _USUAL).stamp(path)


def may_be_urgent(path: str, added: bytes) -> bool:
    """Return whether the bytes that a log has gained are worth reading before their turn."""
    return any(pattern.search(added) for pattern in _URGENT[_by_name(path) or _USUAL])


def _by_name(path: str) -> Format | None:
    name = path.rpartition("/")[2]
    lowered = name.lower()
    return format_named(name) or next((f for f in FORMATS if lowered.endswith(f.suffixes)), None)
