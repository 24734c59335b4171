"""The table of log formats. A new format is one module with a `Format`, and a line in `FORMATS`."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, TypeAlias, Union

from watcher.files.content import bytes_or_empty
from watcher.files.run_files import File, Stamp
from watcher.logs.base import HEAD_BYTES, Format
from watcher.logs.callback_log import CallbackFormat
from watcher.logs.csv_log import CsvFormat
from watcher.logs.cursor import LogCursor
from watcher.logs.json_lines import JsonLinesFormat, is_json_document
from watcher.logs.mlflow import DatabaseFormat, FileStoreFormat
from watcher.logs.printed_files import PrintedFormat
from watcher.logs.tensorboard import EventFormat
from watcher.logs.wandb import WandbFormat

_SNIFFED_BYTES = 65536
_JSON_LINES = (".jsonl", ".ndjson")

# Of a run's logs, the first in this order leads and the others add to its rows.
FORMATS: tuple[Format, ...] = (
    CallbackFormat(),
    _USUAL := JsonLinesFormat(),
    EventFormat(),
    FileStoreFormat(),
    DatabaseFormat(),
    WandbFormat(),
    CsvFormat(),
    PrintedFormat(),
)

if TYPE_CHECKING:
    AnyCursor: TypeAlias = LogCursor
else:  # a cached cursor comes back as the class that its format gave it
    AnyCursor = Union[LogCursor, *(each.parser.cursor_class for each in FORMATS)]

RUN_NAMES = {name: each for each in FORMATS for name in each.run_names}
HOMES = {name: runs for each in FORMATS for name, runs in each.homes.items()}
_PATHS = {each: re.compile(each.paths) for each in FORMATS if each.paths}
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
    named = _by_name(path)
    if named and not named.is_fallback:
        return named
    start = bytes_or_empty(path, count=HEAD_BYTES)
    found = next((each for each in FORMATS if start and each.recognizes(start)), named or _USUAL)
    return _USUAL if found.is_fallback and path.endswith((".json", *_JSON_LINES)) else found


def is_log(path: str) -> bool:
    """Return whether a file that the user names is a log, rather than a Trainer's state."""
    found = format_of(path)
    if not found.is_text:
        return True
    start = bytes_or_empty(path, count=_SNIFFED_BYTES)
    if is_json_document(start):
        return False
    return bool(_by_name(path)) or path.endswith(_JSON_LINES) or found.recognizes(start)


def logs_with(path: str) -> list[str]:
    """Return the logs that a file holds or is a part of. Raises BadFile or OSError."""
    return [log for each in FORMATS for log in each.logs_with(path)]


def chosen(files: Iterable[File], *, has_states: bool) -> tuple[File, ...]:
    """Return those of one run's log files that are read. State files leave out a fallback."""
    by_format = defaultdict(list)
    for file in files:
        by_format[format_of(file.path)].append(file)
    wanted = (each for each in by_format if not (has_states and each.is_fallback))
    return tuple(file for each in wanted for file in each.choose(by_format[each]))


def log_stamp(path: str) -> Stamp | None:
    """Return a stamp that changes whenever the log does, or `None` if the log is gone."""
    return (_by_name(path) or _USUAL).stamp(path)


def may_be_urgent(path: str, added: bytes) -> bool:
    """Return whether the bytes that a log has gained are worth reading before their turn."""
    return any(pattern.search(added) for pattern in _URGENT[_by_name(path) or _USUAL])


@lru_cache(maxsize=2048)
def _by_name(path: str) -> Format | None:
    found = format_named(path.rpartition("/")[2])
    return found or next((each for each, paths in _PATHS.items() if paths.fullmatch(path)), None)
