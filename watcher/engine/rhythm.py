"""Learns from each observation how often a run shows progress."""

from collections.abc import Sequence
from itertools import pairwise

from watcher.model.observation import Checkpoint, Observation
from watcher.rules import stall

_LATEST_ROWS = 10


def learn(
    timer: stall.ProgressTimer,
    before: Observation,
    found: Observation,
    saves: Sequence[Checkpoint],
    waited: float | None,
    longest_eval: float,
) -> None:
    """`saves` are consecutive. `waited` is how long this progress took, if that was watched."""
    if found.new_run or found.live_log != before.live_log:
        timer.gaps = []
    watched = [] if waited is None else [waited]
    if found.process:  # the callback's signs of progress come far more often than its rows
        timer.learn(watched if found.process == before.process else [])
    elif found.live_log:
        latest = (found.live_rows or found.rows)[-_LATEST_ROWS:]
        timer.learn(_gaps([row.seconds for row in latest if row.seconds is not None]) or watched)
    else:
        timer.learn(_gaps([save.written_at for save in saves]))

    timer.evaluation = 0.0 if found.process else longest_eval
    timer.least = stall.FLOOR
    if not found.live_log and not timer.gaps:
        timer.least = stall.UNKNOWN_RHYTHM
    elif found.live_log and not found.process and not timer.evaluation:
        timer.least = stall.UNSEEN_EVALUATION


def _gaps(times: list[float]) -> list[float]:
    return [later - earlier for earlier, later in pairwise(times)]
