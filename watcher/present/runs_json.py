"""Statuses as strict JSON, fast enough for tens of thousands."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from watcher.model import strict_json
from watcher.model.status import RunStatus
from watcher.model.text import number

S = TypeVar("S", bound=msgspec.Struct)

_PIECE = 50  # runs


def runs_json(runs: Sequence[RunStatus]) -> Iterator[str]:
    """Yield the JSON array of these runs, piece by piece."""
    yield "["
    for start in range(0, len(runs), _PIECE):
        yield ", " * (start > 0) + ", ".join(map(_run_json, runs[start : start + _PIECE]))
    yield "]"


def _run_json(run: RunStatus) -> str:
    """Encode a run with msgspec, ten times as fast, unless it has a non-ASCII name."""
    strict = _spelled(run, "loss", "reward", "steps_per_second", "seconds_left")
    if run.incidents:
        incidents = [_spelled(each, "value", "latest_value", "normal") for each in run.incidents]
        strict = replace(strict, incidents=incidents)
    if math.isfinite(sum(run.recent_loss) + sum(run.recent_reward)):
        with suppress(UnicodeError):
            return msgspec.json.encode(strict).decode("ascii")
    return strict_json.dumps(run)


def _spelled(record: S, *names: str) -> S:
    """Return the record with words for those figures that msgspec would turn into null."""
    for name in names:
        if (figure := getattr(record, name)) and not math.isfinite(figure):
            record = replace(record, **{name: number(figure)})
    return record
