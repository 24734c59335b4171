"""Decides which files of printed output are read, and as the log of which run.

Printed output is the last resort. It is left unread if its job also writes a structured log or
Trainer's checkpoints, so that no fault is told twice.
"""

import math
import os
import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from watcher.files.content import status_of
from watcher.files.errors import BadFile
from watcher.files.run_files import File
from watcher.frameworks.steps import Trail
from watcher.frameworks.trainer.state_file import open_state
from watcher.frameworks.translator import Translator
from watcher.logs.base import Folders
from watcher.logs.formats import RUN_NAMES, log_stamp
from watcher.logs.grouping import first_rows, lone_log
from watcher.model.paths import is_under
from watcher.model.rows import Row
from watcher.model.snapshot import STATE_FILE
from watcher.scan.listing import Listings, join

_LOG_FOLDER = re.compile(r"/(logs?|slurm|(slurm|job)[-_]?(logs?|outs?|outputs?))$")
# What is left of a name without this is shared by the files of one job.
_STREAM_OR_RANK = re.compile(r"[-_.]?(rank|worker|node|gpu)[-_]?\d+|\.(log|txt|(std)?(out|err))$")
_USUAL_NAME = re.compile(r"((train(ing)?|logs?|out(put)?|std(out|err)|run|job|nohup|console)_?)*")
_NEAREST_RUNS = 8  # in time, of those that a file is compared with
_LEAST_PAIRS, _ENOUGH_LOSSES = 3, 20
_ROUNDING = 5e-3  # of three significant digits

Losses = list[tuple[int, float]]  # by step


class JobOutput:
    def __init__(self, listings: Listings, around: Folders) -> None:
        self._listings, self._around = listings, around
        self._verdicts: dict[tuple[str, str], bool] = {}  # by file and run: whether it repeats it
        self._undecided: dict[str, int] = {}  # the files that must grow first, with their sizes
        self.saves_in: dict[str, str] = {}  # for a run that is a file, and its folder's only one

    def owners(self, folders: Sequence[str], runs: Mapping[str, list[str]]) -> dict[str, list[str]]:
        """Return each run that depends on printed output, with its files. `runs` are the others."""
        earlier, self._verdicts, self._undecided, self.saves_in = self._verdicts, {}, {}, {}
        owned: dict[str, list[str]] = defaultdict(list)
        for folder in folders:
            home = _LOG_FOLDER.sub("", folder)
            home = home if self._around.is_searched(home) else folder
            own = next((each for each in (folder, home) if each in runs), None)
            if own and self._repeats_any(folder, [own], runs, earlier):
                continue
            nearby = None
            jobs: dict[str, str] = {}
            for name in ((listing := self._listings.cached(folder)) and listing.output) or ():
                path, stem = join(folder, name), _STREAM_OR_RANK.sub("", name)
                if join(folder, stem) in runs or not self._around.head(path).is_log:
                    continue
                nearby = self._by_time(home, runs) if nearby is None else nearby
                if own or not self._repeats_any(path, self._nearest(path, nearby), runs, earlier):
                    run = jobs.setdefault(stem, own or (home if has_usual_name(name) else path))
                    owned[run].append(path)
            if len(jobs) == 1 and not self._around.is_searched(run):
                self.saves_in[run] = folder
        return owned

    def has_grown(self, path: str) -> bool:
        """Return whether a file that was too short to compare may now be long enough."""
        return path in self._undecided and _size(path) > 1.5 * self._undecided[path]

    def _by_time(self, home: str, runs: Mapping[str, list[str]]) -> list[tuple[float, str]]:
        """Return the runs below a folder, each after the time at which it last changed."""
        below = ((run, self._listings.cached(run)) for run in runs if is_under(run, home))
        return sorted((each.changed_at if each else _time(run), run) for run, each in below)

    def _nearest(self, path: str, nearby: list[tuple[float, str]]) -> list[str]:
        when = _time(path) if nearby else 0.0
        at = bisect(nearby, (when, ""))
        close = nearby[max(0, at - _NEAREST_RUNS) : at + _NEAREST_RUNS]
        return [run for _, run in sorted(close, key=lambda c: abs(c[0] - when))[:_NEAREST_RUNS]]

    def _repeats_any(
        self,
        path: str,
        candidates: Sequence[str],
        runs: Mapping[str, list[str]],
        earlier: Mapping[tuple[str, str], bool],
    ) -> bool:
        """Return whether a file has the losses of a run. A run's own folder needs no proof."""
        is_own = self._around.is_searched(path)
        for run in candidates:
            verdict = earlier.get((path, run))
            if verdict is None and is_own and self._is_trainers(run):
                verdict = True
            elif verdict is None:
                theirs = self._losses_of(run, runs[run])
                verdict = bool(theirs) or None if is_own else _agree(self._losses(path), theirs)
            if verdict is None:
                self._undecided |= {log: _size(log) for log in (path, *runs[run])}
            else:
                self._verdicts[path, run] = verdict
            if verdict:
                return True
        return False

    def _is_trainers(self, run: str) -> bool:
        """Return whether the run has rows in a state file."""
        listing = self._listings.cached(run)
        saves = (join(run, name) for name in listing.checkpoints[-2:]) if listing else ()
        return bool(listing and listing.has_own_rows) or any(
            status_of(join(save, STATE_FILE)) for save in saves
        )

    def _losses_of(self, run: str, logs: Sequence[str]) -> Losses:
        """Return a run's first losses, from the first of its files that has any."""
        listing = self._listings.cached(run)
        named = [join(run, name) for name in RUN_NAMES if listing and name in listing.named]
        if found := next(filter(None, map(self._losses, [*named, *logs])), None):
            return found
        for folder in (*(join(run, name) for name in listing.checkpoints), run) if listing else ():
            with suppress(BadFile, OSError):
                entries = open_state(join(folder, STATE_FILE)).entries()
                return _losses(Translator(Trail()).rows(entries))
        return []

    def _losses(self, path: str) -> Losses:
        keys = self._listings.naming_at(os.path.dirname(path)).layout.keys
        rows = first_rows(lone_log(File(path, (0, 0, 0)), keys))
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
        same = [a for a, b in finite if math.isclose(a, b, rel_tol=_ROUNDING, abs_tol=1e-4)]
        if len(set(same)) >= _LEAST_PAIRS and len(same) >= 0.9 * len(finite):
            return True
    return False if min(len(printed), len(logged)) >= _ENOUGH_LOSSES else None


def _size(log: str) -> int:
    return (log_stamp(log) or (0, 0, 0))[1]


def _time(log: str) -> float:
    return (log_stamp(log) or (0, 0, 0))[0] / 1e9
