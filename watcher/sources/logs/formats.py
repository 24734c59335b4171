"""The formats of log. A new one is a parser and a line in `FORMATS`."""

import re
from contextlib import suppress

from msgspec import Struct

from watcher.sources.errors import BadFile
from watcher.sources.files import read_text
from watcher.sources.logs.callback_log import CallbackParser
from watcher.sources.logs.json_lines import JsonLinesParser
from watcher.sources.logs.parser import Parser

_HEAD_BYTES = 4096


class Format(Struct, frozen=True):
    parser: type[Parser]
    path: str  # a regular expression for the end of a file's path
    head: bytes  # and for the start of a file with another name


# Of a run's logs, the first in this order leads and the others add to its rows.
FORMATS = {
    "callback": Format(CallbackParser, r"/watcher_log\.jsonl", rb'\s*\{"v": ?\d+, ?"event"'),
    "json lines": Format(JsonLinesParser, r"/(trainer_log|logging)\.jsonl", rb""),
}


def format_of(path: str) -> str:
    for name, each in FORMATS.items():
        if re.search(f"({each.path})$", path):
            return name
    head = b""
    with suppress(BadFile, OSError):  # the tailer reports it
        head = read_text(path, count=_HEAD_BYTES)
    return next(name for name, each in FORMATS.items() if re.match(each.head, head))
