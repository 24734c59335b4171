"""The launcher's end of its link to the job: it injects code, writes plans and reads reports."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from watcher.launcher.injected import backups
from watcher.launcher.injected.link import ANSWERED, PLANS, REPORTS, USED

if TYPE_CHECKING:  # dataclasses are slow to define, and the job is waiting
    from watcher.launcher.injected.records import Plan
    from watcher.launcher.reports import Report

_PACKAGE = "_watcher_job"


class JobLink:
    """A folder that leads the job's PYTHONPATH, and through which both sides talk."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self._read = self._answered = 0
        self._unanswered: deque[tuple[Report, int]] = deque()  # each with the offset of its end
        self._backups: dict[str, str] = {}
        self._launches = 0
        # It is on the node's own disk, where it takes nothing from the run's quota.
        self._weights = os.path.join(tempfile.gettempdir(), f"watcher-{os.urandom(8).hex()}")
        here, package = Path(__file__).parent, self.folder / _PACKAGE
        package.mkdir(parents=True)
        for source in [*(here / "injected").glob("*.py"), here.parent / "callback.py"]:
            place = self.folder if source.name == "sitecustomize.py" else package
            shutil.copyfile(source, place / source.name)
        (self.folder / REPORTS).touch()

    def prepare(self, plans: Sequence[Plan], *, keeps: bool, heals: bool = False) -> None:
        """Sets up the next launch, with a backup of each folder that has a plan. Raises OSError.

        With `keeps`, the job reports each save, and lets watcher have its turn before the next.
        With `heals`, it also notes what a relaunch would need.
        """
        self.answer_all()
        self.restore()
        self._launches += 1
        shutil.rmtree(self.folder / USED, ignore_errors=True)
        (self.folder / USED).mkdir()
        try:
            for plan in plans:
                folder = plan.training.folder
                if folder in self._backups:
                    continue
                if backup := backups.make(folder, plan.checkpoint):
                    self._backups[folder] = backup
            launch: dict[str, object] = {
                "plans": list(map(asdict, plans)),
                "backups": self._backups,
                "keeps": keeps,
            }
            launch |= {"heals": heals, "number": self._launches, "first_report": self._read}
            self._write(PLANS, json.dumps(launch | {"weights_folder": self._weights}))
        except OSError:
            self.restore()
            raise

    def restore(self) -> None:
        """Puts back the backups that no training has claimed. Call it when a launch has exited."""
        for folder, backup in list(self._backups.items()):
            with suppress(OSError):  # the backup stays on disk, and the next call tries again
                backups.put_back(backup, folder)
                del self._backups[folder]

    def close(self) -> None:
        """Restores the backups, and removes the final weights that the job left for a relaunch."""
        self.restore()
        shutil.rmtree(self._weights, ignore_errors=True)

    def new_reports(self) -> list[Report]:
        reports = []
        with suppress(OSError), open(self.folder / REPORTS, "rb") as file:
            file.seek(self._read)
            while (line := file.readline()).endswith(b"\n"):
                from watcher.launcher.reports import report_in  # never before the first launch

                self._read += len(line)
                if report := report_in(line):
                    reports.append(report)
                    self._unanswered.append((report, self._read))
        return reports

    def answer(self, report: Report) -> None:
        """Lets the job go on, past this report and those before it."""
        offset = next((end for each, end in self._unanswered if each is report), 0)
        self._answer_up_to(offset)

    def answer_all(self) -> None:
        self.new_reports()
        self._answer_up_to(self._read)

    def _answer_up_to(self, offset: int) -> None:
        while self._unanswered and self._unanswered[0][1] <= offset:
            self._unanswered.popleft()
        if offset > self._answered:
            with suppress(OSError):
                self._write(ANSWERED, str(offset))
                self._answered = offset

    def _write(self, name: str, text: str) -> None:
        staging = self.folder / f"{name}.new"
        staging.write_text(text, encoding="ascii")
        os.replace(staging, self.folder / name)
