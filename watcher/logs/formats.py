"""The formats of log. A new one is a parser and a line in `FORMATS`."""

import re
from contextlib import suppress

from msgspec import Struct

from watcher.files.content import parse_object, read_bytes, read_text
from watcher.files.errors import BadFile
from watcher.frameworks.dialects import LOSSES, STEPS, plain
from watcher.logs import event_records
from watcher.logs.callback_log import CallbackParser
from watcher.logs.csv_log import CsvParser
from watcher.logs.json_lines import JsonLinesParser
from watcher.logs.parser import Parser
from watcher.logs.tensorboard import EventParser

_HEAD_BYTES = 65536
_SNIFFED_LINES = 20


class Format(Struct, frozen=True):
    parser: type[Parser]
    name: str  # a regular expression for a file's name
    head: bytes  # and for the start of a file with another name
    binary: bool = False
    file_per_launch: bool = False
    gets_rewritten: bool = False  # in place, with the rows that it had

    def read(self, path: str, offset: int, count: int) -> bytes:
        return (read_bytes if self.binary else read_text)(path, offset, count)


CALLBACK = Format(CallbackParser, r"watcher_log\.jsonl", rb'\s*\{"v": ?\d+, ?"event"')
JSON_LINES = Format(JsonLinesParser, r"(trainer_log|logging)\.jsonl", rb'(?sm).*?^[ \t]*\{\s*"')
# Of a run's logs, the first in this order leads and the others add to its rows.
FORMATS = (
    CALLBACK,
    JSON_LINES,
    Format(EventParser, r".*tfevents.*", event_records.HEAD, binary=True, file_per_launch=True),
    Format(
        CsvParser,
        r"(?i).*\.[ct]sv",
        rb"(?is).{0,1000}?(loss|step)[^\r\n]*+[\r\n]++[^\r\n]*\d[,;\t]",
        gets_rewritten=True,
    ),
)


def format_of(path: str) -> Format:
    if named := _by_name(path):
        return named
    for each in FORMATS:
        with suppress(BadFile, OSError):  # the tailer reports it
            if re.match(each.head, each.read(path, 0, 4096)):
                return each
    return JSON_LINES


def _by_name(path: str) -> Format | None:
    name = path.rpartition("/")[2]
    return next((each for each in FORMATS if re.fullmatch(each.name, name)), None)


def is_written_at_once(path: str) -> bool:
    """Other logs may stay empty for minutes, while their writer fills a buffer."""
    return _by_name(path) in (CALLBACK, JSON_LINES)


def is_log(path: str) -> bool:
    """Whether a file of any name is a log, rather than a Trainer's state."""
    try:
        found = format_of(path)
        head = b"" if found.binary else read_text(path, count=_HEAD_BYTES)
    except (BadFile, OSError):
        return False
    for line in head.splitlines()[:_SNIFFED_LINES]:
        if line.strip() in (b"[", b"{") or b'"log_history"' in line:
            return False
        names = set(map(plain, parse_object(line) or ()))
        if any("step" in name for name in names) or not names.isdisjoint((*STEPS, *LOSSES)):
            return True
    return found is not JSON_LINES or path.endswith((".jsonl", ".ndjson"))
