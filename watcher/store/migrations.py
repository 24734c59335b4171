"""Brings a database of any released format to today's. No other code knows an older format.

Format 2 added the tables `actions` and `acknowledgements`. Format 3 moved each run's snapshot out
of its record into `snapshots`, and gave stored fields their names in the source. Format 4 packed
the points of curves. A value that does not decode is left as it is, for the daemon to report as
damage.
"""

import math
import sqlite3
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from watcher.engine.gauges import Gauges
from watcher.frameworks.catalog import PLAIN, TRAINER
from watcher.history.curves import columns_of, packed_points, progress_metric
from watcher.history.history import Findings
from watcher.model.codec import pack, unpack
from watcher.model.incident import ACTION, KEEP_LAST_GOOD
from watcher.model.message import Message, Role
from watcher.model.snapshot import Cache, Judgement, Revision, Snapshot
from watcher.model.status import RunStatus
from watcher.present.views import View
from watcher.store.records import DaemonState, PendingNotice, RunRecord, decode

T = TypeVar("T")
Stored = dict[str, Any]

_UNDECODABLE = (ValueError, LookupError, TypeError, AttributeError, struct.error)
_ROLES = {  # by how a fact's label began
    "Run": Role.RUN,
    "Host": Role.HOST,
    "Page": Role.LINK,
    "Seen it": Role.COMMAND,
    "Last good checkpoint": Role.CHECKPOINT,
    "Stop the job": Role.RECOVERY,
    "If it does not recover": Role.RECOVERY,
    "Or, ": Role.RECOVERY,
    "Resume with": Role.RESUME,
    "Note": Role.CAVEAT,
}


class _PackedParts(Struct):
    """The parts of an old run that were packed on their own."""

    settled: bytes = b""
    live: bytes = b""
    packed_gauges: bytes = b""


class _RecordParts(Struct):
    run: _PackedParts


def migrate(database: sqlite3.Connection, version: int) -> None:
    """Convert the values of an older format, inside the caller's transaction."""
    if version < 3:
        _migrate_from_1_or_2(database)
    else:
        _convert(database, "runs", "record", "true", _record_of_3)
        _convert(database, "snapshots", "snapshot", "true", _snapshot_of_3)


def _record_of_3(data: bytes) -> Stored:
    old, parts = unpack(data, dict), unpack(data, _RecordParts).run
    return old | {"run": old["run"] | {"packed_gauges": gauges(parts.packed_gauges)}}


def _snapshot_of_3(data: bytes) -> Snapshot:
    """Return it with enough of its history to draw until the files are read."""
    seen = unpack(data, Snapshot)
    findings = _typed(_with_packed_curves(unpack(seen.cache.history, dict)), Findings)
    return replace(seen, cache=Cache(history=pack(findings)))


def _with_packed_curves(old: Stored) -> Stored:
    for curve in old.get("curves", {}).get("named", {}).values():
        for name in ("overview", "recent"):
            curve[f"packed_{name}"] = packed_points(*columns_of(curve.pop(name)))
    return old


def _migrate_from_1_or_2(database: sqlite3.Connection) -> None:
    unconfirmed = []
    for (path,) in database.execute("SELECT path FROM runs").fetchall():
        with suppress(*_UNDECODABLE):
            unconfirmed += _migrate_run(database, path)
    database.execute("UPDATE meta SET key = 'daemon' WHERE key = 'memo'")
    _convert(database, "meta", "value", "key = 'daemon'", _daemon)
    if unconfirmed:
        notices = pack([_may_not_have_run(unconfirmed)])
        database.execute("REPLACE INTO meta VALUES ('notices', ?)", [notices])
    _convert(database, "outbox", "message", "true", _message)


def _convert(
    database: sqlite3.Connection,
    table: str,
    column: str,
    where: str,
    new: Callable[[bytes], object],
) -> None:
    for (row,) in database.execute(f"SELECT rowid FROM {table} WHERE {where}").fetchall():
        ((old,),) = database.execute(f"SELECT {column} FROM {table} WHERE rowid = ?", [row])
        with suppress(*_UNDECODABLE):
            update = f"UPDATE {table} SET {column} = ? WHERE rowid = ?"
            database.execute(update, (pack(new(old)), row))


def _migrate_run(database: sqlite3.Connection, path: bytes) -> list[str]:
    """Convert one run. Returns its path if a command of it may not have run."""
    ((data,),) = database.execute("SELECT record FROM runs WHERE path = ?", [path])
    statuses = database.execute("SELECT status FROM statuses WHERE path = ?", [path])
    status = next((decode(each, RunStatus) for (each,) in statuses), None)
    record = _record(unpack(data, dict))
    run = record.run
    run.state = status.state if status else run.state
    # Format 1 kept its queue in memory, and called a command started while it still waited.
    waited = [
        (entry, name)
        for entry in run.ledger.open_entries()
        for name, text in entry.actions.items()
        if text.startswith("Started the command")
    ]
    for entry, name in waited:
        entry.actions[name] = "The command may not have run: watcher was stopped for an upgrade."
    database.execute("UPDATE runs SET record = ? WHERE path = ?", [record.packed(), path])
    database.execute("REPLACE INTO snapshots VALUES (?, ?)", [path, pack(run.seen)])
    new_status = pack(View(run).status())
    database.execute("UPDATE statuses SET status = ? WHERE path = ?", [new_status, path])
    return [run.path] if waited else []


def _record(old: Stored) -> RunRecord:
    run, parts = old["run"], _typed(old["run"], _PackedParts)
    seen = _snapshot(run, parts.live or parts.settled)
    run["high_water"] = run.pop("reach") | {
        "ending": run["seen"].get("ending"),
        "process": run["seen"].get("process"),
        "outran_an_end": run.get("outran_an_end", False),
    }
    run["ledger"] = _ledger(run["ledger"]) | {
        "finish_told": run["finish_told"],
        "known": old.get("known", []),
    }
    run["timer"], run["actions"] = run.pop("pulse"), old.get("actions", {})
    run["job"] = {"slurm": run.get("job", {}).get("slurm")}
    del run["seen"]
    record = _typed(old, RunRecord)
    record.run.seen, record.run.packed_gauges = seen, gauges(parts.packed_gauges)
    return record


def _snapshot(run: Stored, history: bytes) -> Snapshot:
    """Return the old snapshot, with enough of its history to draw until the files are read."""
    findings = Findings()
    with suppress(*_UNDECODABLE):
        old = unpack(history, dict)
        incidents = list(map(_incident, old["book"]["incidents"]))
        old["row_incidents"] = old["book"] | {"incidents": incidents}
        findings = _typed(_with_packed_curves(old), Findings)
    curves = findings.curves.named
    progress, losses = curves.get(progress_metric(curves)), curves.get("loss")
    judgement = Judgement(
        has_rows=bool(history),
        first_loss=losses.start if losses else None,
        loss_step=progress.latest[0] if progress else 0,
        doubted_after=run.get("doubted_after"),
        seconds_trained=run.get("seconds_trained"),
    )
    framework = PLAIN if run["seen"].get("other_trainer") else TRAINER
    seen = _typed(run["seen"] | {"framework": framework.name}, Snapshot)
    cache = Cache(history=pack(findings))
    return replace(seen, revision=Revision(cache=-1), judgement=judgement, cache=cache)


def gauges(packed: bytes) -> bytes:
    """Convert what the probes and the times of saves have taught the rules."""
    with suppress(*_UNDECODABLE):
        old = unpack(packed, dict)
        for each in (old["memory"], *old["memory"]["pools"].values()):
            each.setdefault("is_open", each.get("full", False))
        with suppress(*_UNDECODABLE):  # format 1 sampled speeds without a bound on their noise
            usual = old["saves"]["launch"]["usual"]
            usual["sample"] = [(*speed, math.inf)[:3] for speed in usual["sample"]]
        return pack(_typed(_with_packed_curves(old), Gauges))
    return b""


def _ledger(old: Stored) -> Stored:
    entries = [entry | {"incident": _incident(entry["incident"])} for entry in old["entries"]]
    # That a checkpoint could not be kept was an incident, and is now a notice.
    return old | {"entries": [e for e in entries if e["incident"]["key"] != KEEP_LAST_GOOD]}


def _incident(old: Stored) -> Stored:
    return old | {"key": old["cause"]}


def _daemon(data: bytes) -> DaemonState:
    old = unpack(data, dict)
    subjects = {
        key: each | {"ledger": _ledger(each["ledger"])} for key, each in old["concerns"].items()
    }
    return _typed(old | {"host_subjects": subjects}, DaemonState)


def _may_not_have_run(paths: list[str]) -> PendingNotice:
    summary = (
        "The earlier watcher stopped before these runs' commands had ended, and did not store"
        f" whether they had begun. They are not run again: {', '.join(sorted(paths))}."
    )
    return PendingNotice(ACTION, "commands may not have run", summary)


def _message(data: bytes) -> Message:
    message = unpack(data, Message)
    facts = [replace(each, role=_role(each.label)) for each in message.facts]
    return replace(message, facts=facts)


def _role(label: str) -> Role:
    return next((role for start, role in _ROLES.items() if label.startswith(start)), Role.DETAIL)


def _typed(stored: Stored, kind: type[T]) -> T:
    return msgspec.convert(stored, kind, str_keys=True)
