"""Joins the folders of a Lightning run that was resumed: each launch takes a new `version_N`."""

import os
from collections.abc import Callable, Sequence

from watcher.files.content import names_in, status_of
from watcher.files.names import LIGHTNING_VERSION
from watcher.frameworks.single_files import step_of


def join_resumed(
    runs: dict[str, list[str]], first_steps: Callable[[str], Sequence[int]]
) -> dict[str, list[str]]:
    """Give the logs of each version that goes on from an earlier one to the run of that one.

    `first_steps` gives the steps of a log's first two losses, or fewer while it has fewer.
    """
    joined = {run: logs for run, logs in runs.items() if not LIGHTNING_VERSION.search(run)}
    earlier: dict[str, list[str]] = {}  # by parent folder
    for version in sorted(runs.keys() - joined.keys(), key=lambda run: (len(run), run)):
        siblings, logs = earlier.setdefault(os.path.dirname(version), []), runs[version]
        steps = first_steps(logs[0]) if siblings and logs else ()
        resumed = (run for run in reversed(siblings) if _goes_on(version, steps, joined[run]))
        if run := next(resumed, None):
            joined[run] += logs
        else:
            joined[version] = logs
            siblings += [version] if logs else []
    return joined


def _goes_on(version: str, steps: Sequence[int], earlier_logs: list[str]) -> bool:
    """Return whether a version begins where a checkpoint of the earlier run left off."""
    if len(steps) < 2 or steps[0] < (gap := steps[1] - steps[0]) + 1:
        return False
    homes = {f"{os.path.dirname(log)}/checkpoints" for log in earlier_logs}
    saved = [step_of(f"{home}/{name}") for home in homes for name in names_in(home)]
    began, last = status_of(f"{version}/hparams.yaml"), status_of(earlier_logs[-1])
    runs_beside = began and last and last.st_mtime > began.st_mtime + 1
    # With a `dirpath`, the checkpoints are elsewhere and tell nothing.
    fits = not saved or any(step and steps[0] - gap <= step <= steps[0] + 1 for step in saved)
    return fits and not runs_beside
