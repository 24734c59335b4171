"""Statuses as strict JSON, fast enough for tens of thousands."""

import math
from collections.abc import Iterable

import msgspec

from watcher.model import strict_json
from watcher.model.status import RunStatus


def runs_json(runs: Iterable[RunStatus]) -> str:
    return f"[{', '.join(map(_run_json, runs))}]"


def _run_json(run: RunStatus) -> str:
    """msgspec is ten times as fast, but writes a NaN as null and does not escape names."""
    figures = (run.loss, run.steps_per_second, run.seconds_left, *(i.value for i in run.incidents))
    if math.isfinite(sum(run.recent_loss) + sum(run.recent_reward) + sum(filter(None, figures))):
        try:
            return msgspec.json.encode(run).decode("ascii")
        except UnicodeError:
            pass
    return strict_json.dumps(run)
