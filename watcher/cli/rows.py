"""`watcher rows`."""

import argparse
import shutil
import sys
import tempfile
from typing import IO

from watcher.cli.run_settings import settings_for
from watcher.cli.stderr import refuse, say
from watcher.files.run_files import RunFiles
from watcher.history.run_reader import read_in_portions
from watcher.model import strict_json
from watcher.model.observation import Observation, Rewind
from watcher.model.rows import Row
from watcher.offline.judging import one_run

_HELD_BYTES = 32 * 1024**2


def run(args: argparse.Namespace) -> int:
    files = one_run(args.path, settings_for(args.path, args.config))
    # A resume late in a long log takes back rows that were already read.
    with tempfile.SpooledTemporaryFile(_HELD_BYTES, "w+") as lines:
        seen = _write_rows(files, lines)
        has_rows = lines.tell() > 0
        lines.seek(0)
        shutil.copyfileobj(lines, sys.stdout)
    for note in seen.notes:
        say(f"note: {note}")
    if seen.problem and not (seen.saving and has_rows):
        return refuse(seen.problem)
    if not (has_rows or seen.notes):
        say(f"note: {files.run} has logged no figures yet")
    return 0


def _write_rows(files: RunFiles, lines: IO[str]) -> Observation:
    for seen, _ in read_in_portions(files, None, at_rest=True):
        if seen.partial and seen.rewind is Rewind.EVERYTHING:
            lines.seek(0)
            lines.truncate()
        rows = [row for row in (*seen.rows, *seen.live_rows) if row.values]
        lines.write("".join(f"{strict_json.dumps(_fields(row))}\n" for row in rows))
    return seen


def _fields(row: Row) -> dict[str, float]:
    """Every number under its logged name, after those that rules know by a name of their own."""
    known = {"step": row.step, "loss": row.loss, "grad_norm": row.grad_norm}
    fields = {name: value for name, value in known.items() if value is not None}
    return fields | {k: v for k, v in row.values.items() if k not in fields and k != "loss"}
