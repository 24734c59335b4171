"""Which of a run's files make one log. TensorBoard starts another file at each launch."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from watcher.files.errors import BadFile
from watcher.files.run_files import File, RunFiles
from watcher.logs.cursor import LogCursor
from watcher.logs.formats import Format, format_of
from watcher.logs.parser import Options
from watcher.logs.tailer import Log, Tailer
from watcher.model.text import printable

_CREATED = re.compile(r"tfevents\.(\d+)")
# Keras, and `add_scalars`, give training and validation the same tags in two folders.
_VALIDATION = re.compile(r"(?<![a-z])(validation|valid|val|eval|test)$", re.IGNORECASE)
_TRAINING = re.compile(r"(?<![a-z])(train|training)$", re.IGNORECASE)


def named(files: RunFiles) -> dict[str, File]:
    """By the path within the run, which is all that a cursor may hold."""
    top = os.path.dirname(files.run) if files.as_of == files.run else files.run
    return {printable(os.path.relpath(file.path, top)): file for file in files.logs}


def log_of(names: Iterable[str], files: dict[str, File], options: Options) -> Log:
    names = tuple(names)
    folder = os.path.dirname(names[-1])
    if _VALIDATION.search(folder) and any(_TRAINING.search(os.path.dirname(n)) for n in files):
        options = replace(options, evaluates=True)
    return Log(
        names, tuple(files[name] for name in names), format_of(files[names[-1]].path), options
    )


def group(files: dict[str, File], options: Options) -> list[Log]:
    """Event files with a loss follow one another, as do those of one folder without."""
    chains: dict[tuple[Format, str], list[str]] = defaultdict(list)
    for name in sorted(files, key=_launch_order):
        log = log_of([name], files, options)
        if not log.format.file_per_launch:
            chains[log.format, name].append(name)
        elif len(files) == 1 or has_loss(log):
            chains[log.format, ""].append(name)
        else:
            chains[log.format, f"{os.path.dirname(name)}/"].append(name)
    return [log_of(names, files, options) for names in chains.values()]


def has_loss(log: Log) -> bool:
    """Going by its first portion."""
    tailer = Tailer(log, LogCursor())
    with suppress(BadFile, OSError):
        tailer.read_portion(stop=lambda cursor: bool(cursor.loss_key))
    return bool(tailer.parser.cursor.loss_key)


def _launch_order(name: str) -> tuple[int, list[int], str]:
    """The name holds the second of creation, and ends in a count within the process."""
    created = _CREATED.search(os.path.basename(name))
    numbers = re.findall(r"\.([0-9]{1,18})(?![^.])", os.path.basename(name))
    return int(created[1][:18]) if created else 0, list(map(int, numbers)), name
