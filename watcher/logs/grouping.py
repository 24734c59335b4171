"""Groups a run's files into logs, and chooses the log that leads."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from watcher.files.errors import BadFile
from watcher.files.run_files import File, RunFiles
from watcher.frameworks.key_roles import Keys
from watcher.logs.base import LEFT_BEHIND_SECONDS, Format, Log
from watcher.logs.cursor import LogCursor
from watcher.logs.formats import FORMATS, format_of
from watcher.logs.parser import ParserOptions
from watcher.model.rows import Row
from watcher.model.text import printable


def named(files: RunFiles) -> dict[str, File]:
    """Return the run's log files by their paths within the run, which a rename leaves alone."""
    is_file = any(file.path == files.run for file in files.logs)
    top = os.path.dirname(files.run) if is_file else files.run
    return {printable(_within(top, file.path)): file for file in files.logs}


def _within(folder: str, path: str) -> str:
    is_inside = path.startswith(f"{folder}/")
    return path[len(folder) + 1 :] if is_inside else os.path.relpath(path, folder)


def log_of(names: Iterable[str], files: dict[str, File], options: ParserOptions) -> Log:
    names = tuple(names)
    found = format_of(files[names[-1]].path)
    options = found.options(names[-1], files.keys(), options)
    return Log(names, tuple(files[name] for name in names), found, options)


def lone_log(file: File, keys: Keys, found: Format | None = None) -> Log:
    """Return one file as a log, for a look at its start."""
    options = ParserOptions(keys, marks_rows=False)
    return Log((file.path,), (file,), found or format_of(file.path), options)


def first_rows(log: Log) -> list[Row]:
    """Return the rows as far as the chunk that holds the first loss, within the first portion."""
    with suppress(BadFile, OSError):
        tailer = log.open(LogCursor())
        tailer.read_portion(stop=lambda cursor: bool(cursor.loss_key))
        return [record.row for record in tailer.parser.records]
    return []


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
    if len(logs) < 2:
        return logs
    training = [log for log in logs if log.format.is_always_training or _has_loss(log)]
    if structured := [log for log in training if not log.format.is_fallback]:
        training, logs = structured, [log for log in logs if not log.format.is_fallback]
    lead = _leading(training or logs)
    return sorted(logs, key=lambda log: (log is not lead, log.name))


def _leading(training: list[Log]) -> Log:
    """Return the most telling log of the latest launch."""
    since = max(log.file.written_at for log in training) - LEFT_BEHIND_SECONDS
    return min(
        (log for log in training if log.file.written_at >= since),
        key=lambda log: (FORMATS.index(log.format), -log.file.written_at),
    )


def _has_loss(log: Log) -> bool:
    return any(row.loss is not None for row in first_rows(log))
