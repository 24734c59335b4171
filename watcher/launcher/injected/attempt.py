"""Finds the plan for one training and reports what becomes of it, whatever the framework."""

from __future__ import annotations

import json
import os
import signal
import socket
import traceback
from dataclasses import asdict
from typing import Any

from . import backups, identity, trackers
from .job_process import JobProcess, harmless
from .link import plan_from
from .ranks import Ranks
from .records import (
    Began,
    Ended,
    Plan,
    Refused,
    Replayed,
    Saved,
    Stepped,
    Training,
)

_REFUSALS = {
    "other_training": "this is not the training that wrote them",
    "ranks": "not every rank can see watcher's state folder and the checkpoint",
    "checkpoint_gone": "the one to resume from is gone",
}


class Attempt:
    """One call of `train()` on one rank.

    A framework's patch calls `take_plan`, `began`, `stepped`, `saved` and `ended`, in that order.
    """

    def __init__(self, process: JobProcess, folder: str, traits: dict[str, str]) -> None:
        self._process, self.link, self.ranks = process, process.link, Ranks()
        self.is_main = self.ranks.rank == 0
        folder, self.trial = os.path.realpath(folder), identity.current_trial()
        ended = map(identity.without_stamps, self.link.ended_folders())
        place = list(ended).count(identity.without_stamps(folder))
        self.training = Training(folder, place, {**traits, "trial": self.trial or ""})
        self.plan: Plan | None = None
        self.has_begun = False
        process.latest = self.training
        process.count_training(+1)

    def take_plan(self, *, resumes_itself: bool) -> Plan | None:
        """Returns this training's plan to every rank, or to none.

        Raises SystemExit where training afresh would overwrite the checkpoints of a refused plan.
        """
        trackers.training_starts(self.training, resumes=False)
        if not self.link.plans:
            return None
        verdict = self.ranks.agree(self._choose)
        if verdict is None:
            verdict = self._choose(all_present=False) if self.is_main else "{}"
        choice = json.loads(verdict)
        if not choice:
            return None
        plan = plan_from(choice["plan"])
        reason: Any = choice["reason"] or "ranks"
        is_visible = not plan.checkpoint or os.path.exists(plan.checkpoint)
        if not choice["reason"] and self.ranks.agree(str, willing=is_visible) is not None:
            self.plan = plan
            trackers.training_starts(self.training, resumes=True)
            return plan
        shares_folder = plan.training.folder == self.training.folder
        exits = bool(plan.checkpoint) and shares_folder and not resumes_itself
        self.send(Refused(self.training, plan, reason, (*choice["differences"],), exits))
        if exits:
            raise SystemExit(
                f"watcher: not training, since it would overwrite the checkpoints in"
                f" {plan.training.folder}: {_REFUSALS[reason]}"
            )
        return None

    def began(self, step: int, **facts: Any) -> None:
        """Reports the start, and waits until the launcher has dealt with it."""
        self.has_begun = True
        if self.is_main:
            trackers.note_open_runs()
        if self.ranks.leads_node:
            report = Began(
                self.training,
                int(step),
                socket.gethostname(),
                os.getpid(),
                is_main=self.is_main,
                several_nodes=self.ranks.several_nodes,
                plan=self.plan,
                is_trial=self.trial is not None,
                **facts,
            )
            self.link.send(report, awaited=self.is_main)
            self.link.wait_for_answer()

    def stepped(self, step: int, rate: float | None, lr_scale: float) -> None:
        self.send(Stepped(self.training, int(step), rate, lr_scale))

    def saved(self, step: int) -> None:
        """Reports a save. Call `link.wait_for_answer` before the next, which may delete it."""
        self.send(Saved(self.training, int(step)), awaited=True)

    def ended(
        self,
        step: int,
        error: BaseException | None,
        *,
        stopped: bool = False,
        final_weights: str | None = None,
    ) -> None:
        how: Any = ending_of(error) if error else "stopped" if stopped else "finished"
        code = None
        if isinstance(error, SystemExit):
            code = error.code if isinstance(error.code, int) else int(error.code is not None)
        name = type(error).__name__ if error else None
        self._close(Ended(self.training, int(step), how, code, name, self.has_begun, final_weights))

    def replayed(self, plan: Plan) -> None:
        """Takes the place of `began` and `ended` for a plan of a finished training."""
        earlier = plan.training.folder
        is_shared = sum(each.training.folder == earlier for each in self.link.plans) > 1
        if self.is_main and earlier != self.training.folder and not is_shared:
            with harmless(f"link the checkpoints of {earlier}"):  # the next stage may load one
                backups.link_checkpoints(earlier, self.training.folder)
        self._close(Replayed(self.training, plan))

    def _close(self, report: Ended | Replayed) -> None:
        self.send(report)
        trackers.training_ended()
        self._process.count_training(-1)

    def send(self, report: Any, *, awaited: bool = False) -> None:
        if self.is_main:
            self.link.send(report, awaited=awaited)

    def _choose(self, *, all_present: bool = True) -> str:
        """Returns, as JSON, the closest unused plan and any reason to refuse it. For rank 0."""
        self._put_back(self.training.folder)
        here = [
            each for each in self.link.plans if identity.same_folder(each.training, self.training)
        ]
        candidates = [
            (identity.differences(plan.training, self.training, has_siblings=len(here) > 1), plan)
            for plan in here
            if not self.link.is_used(plan)
        ]
        if not candidates:
            return "{}"
        differences, plan = min(candidates, key=lambda each: len(each[0]))
        self._put_back(plan.training.folder)
        if differences:
            reason = "other_training"
        elif not self.link.use(plan):
            return "{}"
        elif plan.checkpoint and not os.path.exists(plan.checkpoint):
            reason = "checkpoint_gone"
        else:
            reason = "" if all_present else "ranks"
        return json.dumps({"plan": asdict(plan), "reason": reason, "differences": differences})

    def _put_back(self, folder: str) -> None:
        if backup := self.link.backups.get(folder):
            with harmless(f"restore {folder} from {backup}"):
                backups.put_back(backup, folder)


def ending_of(error: BaseException) -> str:
    """Returns `Ended.how` for an exception that left `train()`."""
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    if isinstance(error, SystemExit):
        return "interrupted" if _came_from_a_signal_handler(error) else "sys_exit"
    is_pruned = any(kind.__name__ == "TrialPruned" for kind in type(error).__mro__)
    return "pruned" if is_pruned else "exception"


def _came_from_a_signal_handler(error: BaseException) -> bool:
    handlers = {getattr(signal.getsignal(each), "__code__", None) for each in signal.Signals}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))
