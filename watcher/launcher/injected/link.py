"""The job's end of its link to the launcher: files in one folder, so it works across hosts."""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .records import Plan

PLANS, REPORTS, ANSWERED = "plans.json", "reports.jsonl", "answered"
USED = "used"  # a folder, with a file for each plan that a training has taken
PATIENCE = 15.0  # the longest that training waits for a launcher, which may be dead


class Link:
    """Reads the launch's plans, and sends reports."""

    def __init__(self, folder: str | None = None) -> None:
        self.folder = folder or os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
        with open(self._path(PLANS), encoding="ascii") as file:
            launch = json.load(file)
        self.keeps: bool = launch["keeps"]
        self.heals: bool = launch["heals"]
        self.plans = [plan_from(each) for each in launch["plans"]]
        self.backups: dict[str, str] = launch["backups"]  # by the folder that each is a copy of
        self.weights_folder: str = launch["weights_folder"]  # for those of finished trainings
        self.number: int = launch["number"]  # of the launch
        self._first_report: int = launch["first_report"]
        self._awaited = self._ignored = 0  # offsets in the reports

    def is_used(self, plan: Plan) -> bool:
        return os.path.exists(self._mark(plan))

    def use(self, plan: Plan) -> bool:
        """Marks the plan as used, and returns whether this process was the first to do so."""
        try:
            os.close(os.open(self._mark(plan), os.O_CREAT | os.O_EXCL))
        except OSError:
            return False
        return True

    def ended_folders(self) -> list[str]:
        """Returns the folder of each training of this launch that its script has left behind.

        One that crashed is left out, since torchrun may start the script again.
        """
        folders: list[str] = []
        with suppress(OSError, ValueError), open(self._path(REPORTS), "rb") as file:
            file.seek(self._first_report)
            last = None
            for report in map(json.loads, file):
                if report["kind"] in ("Ended", "Replayed"):
                    last = report["training"]
                    folders.append(last["folder"])
                elif report["kind"] == "Crashed" and last and report["training"] == last:
                    last = None
                    folders.pop()
        return folders

    def send(self, report: Any, *, awaited: bool = False) -> None:
        line = json.dumps({"kind": type(report).__name__, **asdict(report)}).encode() + b"\n"
        with suppress(OSError), open(self._path(REPORTS), "ab", buffering=0) as file:
            file.write(line)
            if awaited:
                self._awaited = file.tell()

    def wait_for_answer(self) -> None:
        """Waits for the last awaited report. A launcher that does not answer is waited for once."""
        deadline = time.monotonic() + PATIENCE
        while self._ignored <= self._answered() < self._awaited:
            if time.monotonic() > deadline:
                self._ignored = self._awaited
                return
            time.sleep(0.01)

    def _answered(self) -> int:
        with suppress(OSError, ValueError), open(self._path(ANSWERED), encoding="ascii") as file:
            return int(file.read())
        return 0

    def _mark(self, plan: Plan) -> str:
        return os.path.join(self.folder, USED, str(self.plans.index(plan)))

    def _path(self, name: str) -> str:
        return os.path.join(self.folder, name)


def plan_from(fields: dict[str, Any]) -> Plan:
    """Rebuilds a plan from its JSON form."""
    from .records import Plan, Training  # the launcher needs this module before its job starts

    nested = {"training": Training(**fields["training"]), "skip_steps": (*fields["skip_steps"],)}
    return Plan(**{**fields, **nested})
