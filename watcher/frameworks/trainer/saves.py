"""Finds a run's present state file, and the checkpoints that belong to its history."""

import math
import os
from collections.abc import Iterable, Sequence
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from watcher.files.errors import BadFile, reason_of
from watcher.files.kept import kept_checkpoints
from watcher.files.run_files import UNNUMBERED, File, RunFiles, stamp_of
from watcher.files.values import number, whole
from watcher.frameworks.dialects import LAST_STEPS, TIMING_SUFFIXES
from watcher.frameworks.entries import numbers_of, step_of
from watcher.frameworks.key_roles import Keys
from watcher.frameworks.steps import Cadence, Trail
from watcher.frameworks.trainer.arguments import arguments_in, schedule_of
from watcher.frameworks.trainer.endings import ending_of_state, why_end_may_not_show
from watcher.frameworks.trainer.outline import outline_of
from watcher.frameworks.trainer.state_file import Fingerprint, StateFile, open_state
from watcher.frameworks.translator import Translator
from watcher.model.checkpoint_names import step_in
from watcher.model.rows import Row
from watcher.model.snapshot import STATE_FILE, Checkpoint, Ending, SaveSchedule

# Files written closer together than this may have been copied, in any order. No relaunch is as
# quick as the longer span, which applies to files that were not seen to arrive.
CLOSE_SECONDS = 2.0
_COPY_SECONDS = 120.0

# Names no path, and is the same for a checkpoint and its hard-linked copy.
Key = tuple[int, int, int]


def key_of(file: File) -> Key:
    return file.number, file.stamp[0], file.stamp[1]


class Save(Struct):
    """What the present state file said. It outlives the file, which rotation may delete."""

    key: Key
    changed: int
    written_at: float
    fingerprint: Fingerprint
    trail: Trail
    step: int
    loss_step: int
    max_steps: int | None
    last_epoch: float | None  # that the run was heading for
    ending: Ending | None
    best_step: int | None
    note: str | None
    schedule: SaveSchedule
    end_unclear: str | None


class Known(Struct, frozen=True, array_like=True):
    """The verdict on a state file, which holds until the file or the history is rewritten."""

    key: Key
    step: int = 0
    belongs: bool = False
    fault: str | None = None


class Loaded(Struct):
    file: File
    state: StateFile
    save: Save
    rows: list[Row]  # all of them, unless it continues the earlier save
    continues: bool


def same_loss(one: float, other: float) -> bool:
    """Return whether two losses are equal but for the rounding of a log."""
    both_nan = math.isnan(one) and math.isnan(other)
    return both_nan or math.isclose(one, other, rel_tol=1e-6, abs_tol=6e-5)


class Saves:
    """The state files of one snapshot."""

    def __init__(self, files: RunFiles, known: Iterable[Known]) -> None:
        self._files = files
        self.known = {each.key: each for each in known}
        self._failures: dict[Key, str] = {}  # of the file system, so tried again next time
        self._kept: list[tuple[Checkpoint, File | None]] = []
        for copy in kept_checkpoints(files.run) if files.kept else []:
            stamp = stamp_of(path := f"{copy.path}/{STATE_FILE}")
            self._kept.append((copy, File(path, stamp, copy.step, True) if stamp else None))

    def unseen(self, present: Save | None) -> list[File]:
        return [
            file
            for file in self._files.states
            if key_of(file) not in self.known
            or (present and key_of(file) == present.key and file.stamp[2] != present.changed)
        ]

    def newest(
        self, among: Sequence[File], rivals: Sequence[File], earlier: Save | None = None
    ) -> Loaded | None:
        """Load the newest readable file, or a rival that only seems older because of a copy."""
        for file in sorted(among, key=lambda file: (file.stamp[0], file.number), reverse=True):
            while state := self._open(file):
                best, state = self._highest_copy(file, state, rivals)
                try:
                    return _load(best, state, earlier, self._files.keys)
                except BadFile as error:
                    self.known[key_of(best)] = Known(key_of(best), fault=reason_of(error))
        return None

    def forget_verdicts(self) -> None:
        self.known = {key: each for key, each in self.known.items() if each.fault}

    def judge(self, save: Save | None, state: StateFile | None, history: list[Row] | None) -> None:
        """Decide of each new file whether it belongs. `history` is every row, if at hand."""
        if not (self._files.states or self._kept or self.known):
            return

        @cache
        def present() -> StateFile | None:
            same = [file for file in self._files.states if save and key_of(file) == save.key]
            return state or (self._open(same[0]) if same else None)

        @cache
        def losses() -> dict[int, float]:
            opened = present() if history is None else None
            return _losses(_rows(opened, self._files.keys) if opened else history or [])

        def belongs(other: StateFile) -> bool:
            if (opened := present()) and opened.continues(other.fingerprint):
                return True
            return _agree(_losses(_rows(other, self._files.keys)), losses())

        last_step = max(save.step if save else 0, history[-1].step if history else 0)
        files = [*self._files.states, *(file for _, file in self._kept if file)]
        unjudged = sum(key_of(file) not in self.known for file in files)
        newest = next(
            (outline_of(f) for f in files if unjudged > 1 and save and key_of(f) == save.key), None
        )
        for file in files:
            key = key_of(file)
            if save and key == save.key:
                self.known[key] = Known(key, save.step, belongs=True)
            elif key in self.known:
                continue
            elif newest and (outline := outline_of(file)) and newest.repeats(outline):
                self.known[key] = Known(key, outline.step, file.in_checkpoint)
            elif other := self._open(file):
                step = _step(other, file)
                may_belong = file.in_checkpoint and step <= last_step
                try:
                    self.known[key] = Known(key, step, may_belong and belongs(other))
                except BadFile as error:
                    self.known[key] = Known(key, fault=reason_of(error))
        self.known = {key: self.known[key] for key in map(key_of, files) if key in self.known}

    def checkpoints(self) -> list[Checkpoint]:
        found = [
            Checkpoint(os.path.dirname(file.path), known.step, file.written_at)
            for file in self._files.states
            if file.in_checkpoint and (known := self.known.get(key_of(file))) and known.belongs
        ]
        found += [
            copy
            for copy, file in self._kept
            if file is None or ((known := self.known.get(key_of(file))) and known.belongs)
        ]
        return sorted(found, key=lambda checkpoint: (checkpoint.step, not checkpoint.kept))

    def faults(self) -> list[tuple[File, str]]:
        """List the files that cannot be read, newest first."""
        files = sorted(self._files.states, key=lambda file: (file.stamp[0], file.number))
        return [(file, fault) for file in reversed(files) if (fault := self._fault(key_of(file)))]

    def _fault(self, key: Key) -> str | None:
        return self._failures.get(key) or (self.known[key].fault if key in self.known else None)

    def _open(self, file: File) -> StateFile | None:
        key = key_of(file)
        if self._fault(key):
            return None
        try:
            if file.path == self._files.run and os.path.isdir(file.path):
                os.listdir(file.path)  # raises the reason why the run could not be listed
            return open_state(file.path)
        except BadFile as error:
            self.known[key] = Known(key, fault=reason_of(error))
        except OSError as error:
            rotated_away = isinstance(error, FileNotFoundError) and not os.path.lexists(file.path)
            if not rotated_away or file.path == self._files.as_of:
                self._failures[key] = reason_of(error)
        return None

    def _highest_copy(
        self, file: File, state: StateFile, rivals: Sequence[File]
    ) -> tuple[File, StateFile]:
        """Return the highest checkpoint that repeats this history: a copy scrambles times."""
        step = _step(state, file)
        higher = [rival for rival in rivals if rival.number > step and rival != file]
        if not higher:
            return file, state
        arrived = bool(self.known) and key_of(file) not in self.known
        since = file.written_at - (CLOSE_SECONDS if arrived else _COPY_SECONDS)
        if any(name.endswith(TIMING_SUFFIXES) for name in state.last_entry()):
            since = -math.inf  # no relaunch repeats a timing exactly, however old the rival
        best, opened, outline = file, state, outline_of(file)
        for rival in sorted(higher, key=lambda rival: rival.number):
            if rival.written_at < since:
                continue
            theirs = outline_of(rival)
            if outline and theirs:
                best, outline = (rival, theirs) if theirs.repeats(outline) else (best, outline)
                continue
            earlier = opened if best is file else self._open(best)
            other = self._open(rival)
            if earlier and other and _step(other, rival) >= step and other.repeats(earlier):
                best, file, opened, outline = rival, rival, other, theirs
        last = opened if best is file else self._open(best)
        return (best, last) if last else (file, opened)


def _step(state: StateFile, file: File) -> int:
    step = whole(state.header.get("global_step"))
    return step if step is not None else file.number % UNNUMBERED


def _rows(state: StateFile, keys: Keys) -> list[Row]:
    return Translator(Trail(), Cadence.of(state.header), keys).rows(state.entries())


def _losses(rows: Iterable[Row]) -> dict[int, float]:
    return {row.step: row.loss for row in rows if row.loss is not None}


def _agree(own: dict[int, float], true: dict[int, float]) -> bool:
    """Return whether the losses match at shared steps or, with none, end before the history."""
    if shared := own.keys() & true.keys():
        return all(same_loss(own[at], true[at]) for at in shared)
    return not own or max(own) < min(true, default=math.inf)


def _load(file: File, state: StateFile, earlier: Save | None, keys: Keys) -> Loaded:
    header, cadence = state.header, Cadence.of(state.header)
    if earlier and not state.continues(earlier.fingerprint):
        earlier = None
    trail = replace(earlier.trail) if earlier else Trail()
    entries = state.entries(earlier.fingerprint.length if earlier else 0)
    rows = Translator(trail, cadence, keys).rows(entries)
    if entries and not rows and not earlier and not any(isinstance(e, dict) for e in entries):
        raise BadFile("log_history holds no logged rows")
    if not header and not earlier and not any(map(_is_trainers, rows)):
        raise BadFile("not a Trainer state: the list holds no loss or evaluation")
    step = max(_step(state, file), trail.step)
    max_steps = whole(header.get("max_steps")) or None
    if not header:  # the rows of a sidecar log, as a list
        max_steps = step_of(numbers_of(state.last_entry())[0], LAST_STEPS) or None
    epoch = number(header.get("epoch"))
    # A checkpoint never holds its own launch's summary, so there `train_loss` alone proves nothing.
    returned = trail.summary_step == step and (
        not file.in_checkpoint or "train_runtime" in state.last_entry()
    )
    arguments = arguments_in(os.path.dirname(file.path))
    schedule = schedule_of(arguments | {"save_steps": header.get("save_steps")})
    save = Save(
        key_of(file),
        file.stamp[2],
        file.written_at,
        state.fingerprint,
        trail,
        step,
        trail.loss_step,
        max_steps,
        epoch * max_steps / step if epoch and max_steps and step else None,
        ending_of_state(header, step, max_steps, returned=returned),
        step_in(str(header.get("best_model_checkpoint"))),
        state.note,
        schedule,
        why_end_may_not_show(header, step, schedule),
    )
    return Loaded(file, state, save, rows, continues=earlier is not None)


def _is_trainers(row: Row) -> bool:
    return row.loss is not None or bool(row.evals) or "train_loss" in row.values
