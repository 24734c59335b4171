"""Groups a run's files into logs, and chooses the log that leads."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from watcher.files.errors import BadFile
from watcher.files.run_files import File, RunFiles
from watcher.logs.base import Format, Log
from watcher.logs.cursor import LogCursor
from watcher.logs.formats import FORMATS, format_of
from watcher.logs.parser import ParserOptions
from watcher.logs.tailer import Tailer
from watcher.model.text import printable

LEFT_BEHIND_SECONDS = 60.0  # a log that is newer than another by more is from a later launch


def named(files: RunFiles) -> dict[str, File]:
    """Return the run's log files by their paths within the run, which a rename leaves alone."""
    top = os.path.dirname(files.run) if files.as_of == files.run else files.run
    return {printable(os.path.relpath(file.path, top)): file for file in files.logs}


def log_of(names: Iterable[str], files: dict[str, File], options: ParserOptions) -> Log:
    names = tuple(names)
    found = format_of(files[names[-1]].path)
    options = found.options(names[-1], files.keys(), options)
    return Log(names, tuple(files[name] for name in names), found, options)


def group(files: dict[str, File], options: ParserOptions) -> list[Log]:
    """Return the logs that these files make, with the leading one first."""
    by_format: dict[Format, list[str]] = defaultdict(list)
    for name in sorted(files):
        by_format[format_of(files[name].path)].append(name)
    logs = [
        log_of(series, files, options)
        for each, names in by_format.items()
        for series in each.series(names, lambda name: _has_loss(log_of([name], files, options)))
    ]
    lead = _leading(logs) if len(logs) > 1 else None
    return sorted(logs, key=lambda log: (log is not lead, log.name))


def _leading(logs: list[Log]) -> Log:
    """Return the most telling log of the latest launch."""
    training = [log for log in logs if log.format.is_always_training or _has_loss(log)] or logs
    since = max(log.file.written_at for log in training) - LEFT_BEHIND_SECONDS
    return min(
        (log for log in training if log.file.written_at >= since),
        key=lambda log: (FORMATS.index(log.format), -log.file.written_at),
    )


def _has_loss(log: Log) -> bool:
    """Return whether the first portion of the log holds a training loss."""
    tailer = Tailer(log, LogCursor())
    with suppress(BadFile, OSError):
        tailer.read_portion(stop=lambda cursor: bool(cursor.loss_key))
    return bool(tailer.parser.cursor.loss_key)
