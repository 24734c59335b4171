"""`watcher rows`."""

import argparse
import shutil
import sys
import tempfile
from typing import IO

from watcher.cli.stderr import note, refuse
from watcher.config.locate import look_up
from watcher.history.cursor import RowBatch
from watcher.history.run_reader import read_rows
from watcher.judging import one_run
from watcher.model import strict_json
from watcher.model.rows import Row

_HELD_BYTES = 32 * 1024**2


def run(args: argparse.Namespace) -> int:
    files = one_run(args.path, look_up(args.config, note, about=[args.path]))
    # A resume late in a long log takes back rows that were already read.
    with tempfile.SpooledTemporaryFile(_HELD_BYTES, "w+") as lines:
        seen, _ = read_rows(files, None, _Printer(lines), at_rest=True)
        has_rows = lines.tell() > 0
        lines.seek(0)
        shutil.copyfileobj(lines, sys.stdout)
    for each in seen.notes:
        note(each)
    if seen.problem and not (seen.saving and has_rows):
        return refuse(seen.problem)
    if not (has_rows or seen.notes):
        note(f"{files.run} has logged no figures yet")
    return 0


class _Printer:
    """A `RowSink` that writes each row as a line of JSON."""

    def __init__(self, lines: IO[str]) -> None:
        self._lines = lines

    def add(self, batch: RowBatch, max_steps: int | None) -> None:
        rows = [row for row in (*batch.rows, *batch.live_rows) if row.values]
        self._lines.write("".join(f"{strict_json.dumps(_fields(row))}\n" for row in rows))

    def clear(self) -> None:
        self._lines.seek(0)
        self._lines.truncate()


def _fields(row: Row) -> dict[str, float]:
    """Return the numbers that rules know by name, and then the rest under their logged names."""
    known = {"step": row.step, "loss": row.loss, "grad_norm": row.grad_norm}
    fields = {name: value for name, value in known.items() if value is not None}
    return fields | {k: v for k, v in row.values.items() if k not in fields and k != "loss"}
