"""Decides which files of printed output are read, and as the log of which run.

Printed output is the last resort. It is left unread if its job also writes a structured log or
Trainer's checkpoints, so that no fault is told twice.
"""

import math
import os
import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from watcher.files.content import status_of
from watcher.files.errors import BadFile
from watcher.files.run_files import File, Stamp
from watcher.frameworks.steps import Trail
from watcher.frameworks.trainer.state_file import open_state
from watcher.frameworks.translator import Translator
from watcher.logs.base import Folders
from watcher.logs.formats import RUN_NAMES, log_stamp
from watcher.logs.grouping import first_rows, lone_log
from watcher.model.rows import Row
from watcher.model.snapshot import STATE_FILE
from watcher.scan.listing import NO_FOLDER, Listings, join

_LOG_FOLDER = re.compile(r"/(logs?|slurm|(slurm|job)[-_]?(logs?|outs?|outputs?))$")
# What is left of a name without this is shared by the files of one job.
_STREAM_OR_RANK = re.compile(r"[-_.]?(rank|worker|node|gpu)[-_]?\d+|\.(log|txt|(std)?(out|err))$")
_USUAL_NAME = re.compile(r"((train(ing)?|logs?|out(put)?|std(out|err)|run|job|nohup|console)_?)*")
_NEAREST_RUNS = 8  # in time, of those that a file is compared with
_LEAST_PAIRS, _ENOUGH_LOSSES = 3, 20
ROUNDING = 5e-3  # of three significant digits
_NO_STAMP = (0, 0, 0)

Losses = list[tuple[int, float]]  # by step


class JobOutput:
    """Keeps what it has found by comparing files from one scan to the next."""

    def __init__(self, listings: Listings, around: Folders) -> None:
        self._listings, self._around = listings, around
        self._runs: Mapping[str, list[str]] = {}  # those that need no output, with their logs
        # By file and run: whether its losses are that run's. By run: that it has losses at all.
        self._verdicts: dict[str, dict[str, bool]] = {}
        self._undecided: dict[str, int] = {}  # the files that must grow first, with their sizes

    def owners(self, folders: Sequence[str], runs: Mapping[str, list[str]]) -> dict[str, list[str]]:
        """Return each run that depends on the output in these folders, with its files."""
        self._runs, self._undecided, earlier = runs, {}, self._verdicts
        self._verdicts, in_order = {}, sorted(runs)
        owned: dict[str, list[str]] = defaultdict(list)
        for folder in folders:
            home = _LOG_FOLDER.sub("", folder)
            home = home if self._around.is_searched(home) else folder
            own = next((each for each in (folder, home) if each in runs), None)
            if own and self._has_losses(own, self._verdicts.setdefault(own, earlier.get(own, {}))):
                continue
            below = in_order[bisect(in_order, f"{home}/") : bisect(in_order, f"{home}0")]
            by_time = sorted((self._changed_at(run), run) for run in ([] if own else below))
            jobs: dict[str, str] = {}  # the run of each stem
            for path, stem in self._training_output(folder):
                verdicts = self._verdicts[path] = earlier.get(path, {})
                if not (by_time and self._repeats_any(path, by_time, verdicts)):
                    run = own or (home if has_usual_name(os.path.basename(path)) else path)
                    owned[jobs.setdefault(stem, run)].append(path)
            if len(jobs) == 1 and not self._around.is_searched(only := jobs.popitem()[1]):
                self._around.note_saves(only, folder)
        return owned

    def has_grown(self, path: str) -> bool:
        """Return whether a file that was too short to compare may now be long enough."""
        return path in self._undecided and _stamp(path)[1] > 1.5 * self._undecided[path]

    def _training_output(self, folder: str) -> Iterator[tuple[str, str]]:
        """Yield each file that shows training and is not named after a run, with its stem."""
        for name in (self._listings.cached(folder) or NO_FOLDER).output:
            path, stem = join(folder, name), _STREAM_OR_RANK.sub("", name)
            if join(folder, stem) not in self._runs and self._around.head(path).is_log:
                yield path, stem

    def _has_losses(self, run: str, verdicts: dict[str, bool]) -> bool:
        if not verdicts:
            listing = self._listings.cached(run) or NO_FOLDER
            states = (f"{run}/{name}/{STATE_FILE}" for name in listing.checkpoints[-2:])
            if listing.has_own_rows or any(map(status_of, states)) or self._losses_of(run):
                verdicts[run] = True
            else:
                self._await(self._runs[run])
        return bool(verdicts)

    def _repeats_any(
        self, path: str, by_time: list[tuple[float, str]], verdicts: dict[str, bool]
    ) -> bool:
        """Return whether a file has the losses of one of the runs that are nearest in time."""
        if any(same and run in self._runs for run, same in verdicts.items()):
            return True
        when, printed = _stamp(path)[0] / 1e9, None
        at = bisect(by_time, (when, ""))
        near = by_time[max(0, at - _NEAREST_RUNS) : at + _NEAREST_RUNS]
        for _, run in sorted(near, key=lambda each: abs(each[0] - when))[:_NEAREST_RUNS]:
            if run in verdicts:
                continue
            printed = printed or self._losses(path)
            same = _agree(printed, self._losses_of(run))
            if same is None:
                self._await([path, *self._runs[run]])
            else:
                verdicts[run] = same
            if same:
                return True
        return False

    def _await(self, logs: Sequence[str]) -> None:
        self._undecided |= {log: _stamp(log)[1] for log in logs}

    def _changed_at(self, run: str) -> float:
        return ((each.stamp if (each := self._listings.cached(run)) else _stamp(run))[0]) / 1e9

    def _losses_of(self, run: str) -> Losses:
        """Return a run's first losses, from the first of its files that has any."""
        listing = self._listings.cached(run) or NO_FOLDER
        named = [join(run, name) for name in RUN_NAMES if name in listing.named]
        if found := next(filter(None, map(self._losses, [*named, *self._runs[run]])), None):
            return found
        for folder in (*(join(run, name) for name in listing.checkpoints), run):
            with suppress(BadFile, OSError):
                entries = open_state(join(folder, STATE_FILE)).entries()
                return _losses(Translator(Trail()).rows(entries))
        return []

    def _losses(self, path: str) -> Losses:
        keys = self._listings.naming_at(os.path.dirname(path)).layout.keys
        rows = first_rows(lone_log(File(path, _NO_STAMP), keys))
        self._listings.answered()
        return _losses(rows)


def has_usual_name(name: str) -> bool:
    """Return whether a file's name says nothing of which job it is, so that its folder does."""
    return bool(_USUAL_NAME.fullmatch(_STREAM_OR_RANK.sub("", name).lower()))


def _losses(rows: Sequence[Row]) -> Losses:
    return [(row.step, row.loss) for row in rows if row.loss is not None]


def _agree(printed: Losses, logged: Losses) -> bool | None:
    """Return whether two logs are of one job, or `None` if they are too short to tell."""
    by_step = dict(logged)
    # Printed steps may be missing, or count from another start.
    pairings = [[(a, b) for (_, a), (_, b) in zip(printed, logged, strict=False)]] + [
        [(loss, by_step[step + shift]) for step, loss in printed if step + shift in by_step]
        for shift in (0, -1, 1)
    ]
    for pairs in pairings:
        finite = [(a, b) for a, b in pairs if math.isfinite(a) or math.isfinite(b)]
        same = [a for a, b in finite if math.isclose(a, b, rel_tol=ROUNDING, abs_tol=1e-4)]
        if len(set(same)) >= _LEAST_PAIRS and len(same) >= 0.9 * len(finite):
            return True
    return False if min(len(printed), len(logged)) >= _ENOUGH_LOSSES else None


def _stamp(log: str) -> Stamp:
    return log_stamp(log) or _NO_STAMP
