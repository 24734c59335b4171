"""What the job has reported of its trainings during one launch."""

import os
import re
from collections.abc import Sequence

from watcher.files.content import status_of
from watcher.files.run_files import modified_at
from watcher.launcher.injected import finished
from watcher.launcher.injected.records import (
    Began,
    Crashed,
    Dropped,
    Ended,
    Imported,
    OtherWork,
    Plan,
    Refused,
    Replayed,
    StepFailed,
    Stepped,
    Training,
)
from watcher.launcher.reports import Report
from watcher.model.checkpoint_names import step_in
from watcher.model.snapshot import Checkpoint

_WHAT_IS_TRAINED = ("trainer", "model", "examples", "data")  # the other traits are settings
_NEVER_BEST = re.compile(r"\d|last|latest|training_args")  # in the name of a save


class Trainings:
    def __init__(self, plans: Sequence[Plan]) -> None:
        """`plans` are those that the launch was given. The last is for the run that broke."""
        self.plan = plans[-1] if plans else None
        self.refused: Refused | None = None
        self.is_other_node = False  # ranks train here, but rank 0 does not
        self.several_nodes = False
        self.other_work = False
        self.error: str | None = None  # the class of the latest exception that ended anything
        self.endings: list[Ended] = []  # of each training that began
        self._imported = self._has_own_loop = False
        self._earlier: list[tuple[Training, str | None]] = []  # each with its final weights
        self._begin(None)

    def _begin(self, began: Began | None) -> None:
        self.latest = began  # of rank 0, if that is on this node. The rest is about this one
        self.stepped: Stepped | None = None
        self.ended: Ended | None = None
        self.failed_step: int | None = None
        self.keeps_its_best = False
        self.dropped: list[Dropped] = []

    def take(self, report: Report) -> None:
        match report:
            case Imported():
                self._imported = True
            case OtherWork():
                self.other_work |= self.ended is None  # the final save is no work of its own
                # During a training, a loop is part of it, as in a benchmark that fits a probe.
                self._has_own_loop |= report.saved is None and bool(self.ended or not self.latest)
                if report.saved and self.latest and self.stepped and not self.ended:
                    self.keeps_its_best |= _may_be_best(report.saved, self.latest.training.folder)
            case Began(is_main=False):
                self.is_other_node, self.several_nodes = not self.latest, True
            case Began():
                # torchrun's own restart, or a smaller batch size, begins the same training again.
                if self.latest and self.latest.training != report.training:
                    weights = self.ended.final_weights if self.ended else None
                    self._earlier.append((self.latest.training, weights))
                self._begin(report)
                self.is_other_node = False
                self.several_nodes |= report.several_nodes
            case Replayed():
                self._earlier.append((report.training, report.plan.checkpoint))
            case Stepped():
                self.stepped = report
            case Dropped():
                self.dropped.append(report)
            case StepFailed():
                self.failed_step = self.failed_step or report.step
            case Ended():
                self.ended = report if report.began else self.ended
                self.endings += [report] if report.began else []
                self.error = report.error
            case Crashed():
                self.error = self.error or report.error
            case Refused():
                self.refused = report

    def plans_for_earlier_stages(self, given: Sequence[Plan]) -> list[Plan] | None:
        """Return the plans that spare each finished training, or `None` if one cannot be spared.

        `given` are this launch's own, which still stand if it ended before it trained.
        """
        if self.latest is None:
            return [each for each in given if each.finished]
        if not all(weights and finished.is_usable(weights) for _, weights in self._earlier):
            return None
        return [Plan(training, weights, finished=True) for training, weights in self._earlier]

    @property
    def count(self) -> int:
        return len(self._earlier) + (self.latest is not None)

    @property
    def has_unsaved_stage(self) -> bool:
        """Whether a relaunch would have to repeat training that came before the latest."""
        is_after_own_loop = self._has_own_loop and self.latest is not None
        return is_after_own_loop or not all(weights for _, weights in self._earlier)

    @property
    def in_sweep(self) -> bool:
        """Whether the latest training is a trial, or repeats the last one with other settings."""
        if not (self.latest and self._earlier):
            return self.latest is not None and self.latest.is_trial
        if self.latest.continues and not self.latest.is_trial:
            return False
        before, now = self._earlier[-1][0].traits, self.latest.training.traits
        is_same_work = all(before.get(name) == now.get(name) for name in _WHAT_IS_TRAINED)
        return self.latest.is_trial or (is_same_work and bool(now.get("data")) and before != now)

    @property
    def only_loading(self) -> bool:
        """Whether the script is one that takes plans, and has yet to do any work."""
        return self._imported and not (self.latest or self.other_work or self.is_other_node)

    @property
    def ended_on_purpose(self) -> bool:
        ended = self.ended
        if ended and ended.how == "sys_exit":
            return not ended.exit_code
        return ended is not None and ended.how in ("pruned", "interrupted")

    @property
    def over_budget_from(self) -> int | None:
        """The first of the steps in a row that took the dropped updates past their budget."""
        steps = {each.step for each in self.dropped}
        step = next((each.step for each in self.dropped if each.over_budget), None)
        while step and step - 1 in steps:
            step -= 1
        return step

    @property
    def checkpoint_elsewhere(self) -> Checkpoint | None:
        """The checkpoint that the plan names, if it lies outside the training's present folder."""
        plan = self.latest.plan if self.latest else self.plan
        taker = self.latest or plan
        path = plan.checkpoint if plan else None
        if not (taker and path) or path.startswith(taker.training.folder + os.sep):
            return None
        status = status_of(path)
        return Checkpoint(path, step_in(path) or 0, modified_at(status)) if status else None

    @property
    def lr_scale(self) -> float:
        """The share of the script's own rate that is in force, or is planned."""
        if known := self.stepped or self.latest:
            return known.lr_scale
        return (self.plan and self.plan.lr_scale) or 1.0


def _may_be_best(path: str, folder: str) -> bool:
    """Return whether a script may overwrite this file only when its score improves."""
    name = os.path.relpath(path, folder).lower()
    return "best" in name or not _NEVER_BEST.search(name)
