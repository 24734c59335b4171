"""Statuses as strict JSON, fast enough for tens of thousands."""

import math
from collections.abc import Iterator, Sequence

import msgspec

from watcher.model import strict_json
from watcher.model.status import RunStatus

_PIECE = 50  # runs


def runs_json(runs: Sequence[RunStatus]) -> Iterator[str]:
    """Yield the JSON array of these runs, piece by piece."""
    yield "["
    for start in range(0, len(runs), _PIECE):
        yield ", " * (start > 0) + ", ".join(map(_run_json, runs[start : start + _PIECE]))
    yield "]"


def _run_json(run: RunStatus) -> str:
    """Encode a run with msgspec, ten times as fast, unless it has a NaN or a non-ASCII name."""
    figures = [run.loss, run.steps_per_second, run.seconds_left]
    figures += [value for each in run.incidents for value in (each.value, each.latest_value)]
    if math.isfinite(sum(run.recent_loss) + sum(run.recent_reward) + sum(filter(None, figures))):
        try:
            return msgspec.json.encode(run).decode("ascii")
        except UnicodeError:
            pass
    return strict_json.dumps(run)
