"""Keeps a command's restarts, and notes what each relaunch goes on to do."""

import os
import time
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from watcher.launcher.injected.records import Began, Dropped, Stepped
from watcher.model.codec import pack
from watcher.model.restart import Restart, RestartState
from watcher.model.snapshot import CALLBACK_LOG, RESTART_LOG


class RestartLog:
    def __init__(self) -> None:
        self.all: list[Restart] = []
        self._first = 0  # the index of the present training's first

    @property
    def present(self) -> list[Restart]:
        """The restarts of the present training, through however many folders."""
        return self.all[self._first :]

    @property
    def used(self) -> int:
        return sum(not each.plan.restores_rate for each in self.all)

    def last_is(self, state: RestartState) -> bool:
        return bool(self.all) and self.all[-1].state is state

    def note_outcome(self, state: RestartState, **facts: object) -> None:
        """Record the first thing that a relaunch did."""
        if self.last_is(RestartState.LAUNCHED):
            self._amend(state=state, **facts)

    def note_beginning(self, began: Began, *, had_plan: bool) -> None:
        folder = began.training.folder
        if had_plan and not began.plan:
            self.note_outcome(RestartState.MOVED_ON)
        elif self.last_is(RestartState.LAUNCHED):
            elsewhere = None if self.all[-1].run == folder else folder
            is_fresh = bool(began.step) and not began.saves_optimizer
            self._amend(
                state=RestartState.TRAINING,
                began_at=began.step,
                continued_in=elsewhere,
                fresh_optimizer=is_fresh,
            )
        if not began.step and not self.present:
            with suppress(OSError):  # that of an earlier run in this folder
                os.unlink(os.path.join(folder, RESTART_LOG))

    def begin_next_training(self) -> None:
        self._first = len(self.all)

    def note_progress(self, report: Stepped | Dropped) -> None:
        last = self.present[-1] if self.present else None
        if last and isinstance(report, Stepped) and last.stepped_at is None:
            self._amend(stepped_at=time.time(), lr_scale=report.lr_scale)
        elif last and isinstance(report, Dropped) and not report.over_budget:
            self._amend(dropped=(*last.dropped, report.step), examples=report.examples)

    def _amend(self, **facts: object) -> None:
        """Change the last restart, and leave the news in its folders for other commands."""
        self.all[-1] = last = replace(self.all[-1], **facts)
        for folder in filter(None, (last.run, last.continued_in)):
            if os.path.exists(log := os.path.join(folder, CALLBACK_LOG)):
                with suppress(OSError):
                    Path(folder, RESTART_LOG).write_bytes(pack(self.present))
                    if "continued_in" in facts and last.continued_in:
                        os.utime(log)  # so that a daemon reads the old folder once more
