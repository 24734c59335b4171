"""Writes run folders with chosen file times, and follows them as the daemon does."""

import json
import os
from enum import Enum
from pathlib import Path

import msgspec

from watcher.history.cursor import Cursor
from watcher.history.run_reader import read_rows
from watcher.model.snapshot import Snapshot
from watcher.scan.discovery import Finder, find_targets

T0 = 1_700_000_000


def history(last, every=10, first=None, offset=0.0):
    return [
        {"epoch": step / 128, "grad_norm": 0.5, "loss": offset + 100 / (step + 25), "step": step}
        for step in range(first or every, last + 1, every)
    ]


def state(rows, step=None, max_steps=300, **header):
    step = rows[-1]["step"] if step is None else step
    fields = {"epoch": step / 128, "global_step": step, "logging_steps": 10, "max_steps": max_steps}
    return {**fields, "log_history": rows, **header}


def dump(document):
    return json.dumps(document, indent=2, sort_keys=True) + "\n"


def put(path, content=b"x", at=None, mode="wb"):
    """`at` is in seconds after T0."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open(mode) as file:
        file.write(content.encode() if isinstance(content, str) else content)
    if at is not None:
        os.utime(path, (T0 + at, T0 + at))
    return path


def save(run, rows, at=None, **header):
    """A checkpoint, written by default at ten seconds a step."""
    document = state(rows, **header)
    step = document["global_step"]
    path = run / f"checkpoint-{step}" / "trainer_state.json"
    return put(path, dump(document), step * 10 if at is None else at)


def append(path, entries, at):
    return put(path, "".join(json.dumps(entry) + "\n" for entry in entries), at, "ab")


def factory_line(row, elapsed=None, total=300):
    seconds = row["step"] * 10 if elapsed is None else elapsed
    clock = f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    metrics = {name: row[name] for name in ("loss", "eval_loss") if name in row}
    return {"current_steps": row["step"], "total_steps": total, **metrics, "elapsed_time": clock}


def event(name, step, at, launch="a", **fields):
    origin = {"host": "node", "pid": 7, "launch": launch}
    progress = {"step": step, "max_steps": 300}
    return {"v": 1, "event": name, "time": T0 + at, **origin, **progress, **fields}


def logged(row, at=None, launch="a"):
    logs = {name: value for name, value in row.items() if name != "step"}
    memory = [{"pool": "host RAM", "used": 5, "capacity": 10, "accelerator": False}]
    at = row["step"] * 10 if at is None else at
    return event("log", row["step"], at, launch, logs=logs, memory=memory)


class Rewind(Enum):
    """How much of what was read before a read has taken back."""

    NOTHING = "nothing"
    LIVE_ROWS = "live rows"
    EVERYTHING = "everything"


class Seen(Snapshot, kw_only=True):
    """A snapshot, with all that its read gave the sink. It is that sink."""

    rewind: Rewind = Rewind.NOTHING
    new_run: bool = False
    rows: list = msgspec.field(default_factory=list)
    live_rows: list = msgspec.field(default_factory=list)
    batch_sizes: list = msgspec.field(default_factory=list)

    def add(self, batch, max_steps):
        if batch.replaces_live_rows and self.rewind is Rewind.NOTHING:
            self.rewind = Rewind.LIVE_ROWS
        self.rows += batch.rows
        self.live_rows += batch.live_rows
        self.batch_sizes.append(len(batch.rows) + len(batch.live_rows))

    def clear(self):
        self.rewind, self.rows, self.live_rows = Rewind.EVERYTHING, [], []


def read_run(files, cursor, *, at_rest=False):
    seen = Seen()
    snapshot, moved_on = read_rows(files, cursor, seen, at_rest=at_rest)
    new_run = snapshot.revision.runs > (cursor.revision.runs if cursor else 0)
    fields = msgspec.structs.asdict(snapshot)
    return msgspec.structs.replace(seen, new_run=new_run, **fields), moved_on


def read(path):
    (files,) = find_targets(str(path))
    return read_run(files, None)[0]


def steps(items):
    return [item.step for item in items]


class Follower:
    """Keeps the history that observations add up to. The cursor goes through storage each time."""

    def __init__(self, run: Path):
        self.run, self.finder = run, Finder(str(run))
        self.stored, self.rows, self.live_rows = None, [], []

    def look(self):
        cursor = self.stored and msgspec.msgpack.decode(self.stored, type=Cursor)
        seen, cursor = read_run(self.finder.scan().runs[str(self.run)], cursor)
        self.stored = msgspec.msgpack.encode(cursor)
        if seen.rewind is Rewind.EVERYTHING:
            self.rows = []
        if seen.rewind is not Rewind.NOTHING:
            self.live_rows = []
        assert not (seen.rows and self.live_rows), "new rows must rewind the live ones"
        self.rows += seen.rows
        self.live_rows += seen.live_rows
        return seen

    @property
    def history(self):
        return self.rows + self.live_rows
