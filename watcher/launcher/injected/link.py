"""The job's end of its link to the launcher: files in one folder, so it works across hosts."""

from __future__ import annotations

import json
import os
import socket
import time
from contextlib import suppress
from typing import Any, Optional

PLAN, REPORTS, ANSWERED = "plan.json", "reports.jsonl", "answered"
ENDED = "ended"  # has a byte for each training of this launch that is over
PATIENCE = 15.0  # the longest that training waits for a launcher, which may be dead

Resume = tuple[Optional[str], float]  # noqa: UP045 - the checkpoint, and the scale of the rate


class Link:
    def __init__(self) -> None:
        self._folder = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
        with open(self._path(PLAN), encoding="ascii") as file:
            plan = json.load(file)
        self.keeps: bool = plan["keeps"]
        self.resumes: dict[str, Resume] = {key: (*each,) for key, each in plan["resumes"].items()}
        self._follows_any_folder = len(self.resumes) == 1
        self._reported = self._ignored = 0  # offsets in the reports

    def claim(self, output_dir: str) -> Resume | None:
        """How this training is to be taken up again, if it is.

        A script may put the time in its folder's name, so the first training need not match.
        """
        folder = os.path.realpath(output_dir)
        if folder in self.resumes:
            return self.resumes.pop(folder)
        if self.resumes and self._follows_any_folder and not self._ended():
            return self.resumes.popitem()[1]
        return None

    def report_start(self, output_dir: str, step: int, **details: Any) -> None:
        self._report("start", output_dir, step, pid=os.getpid(), stage=self._ended(), **details)

    def report_save(self, output_dir: str, step: int) -> None:
        self._report("save", output_dir, step)

    def report_end(self) -> None:
        with suppress(OSError), open(self._path(ENDED), "ab") as file:
            file.write(b".")

    def wait_for_answer(self) -> None:
        """Until watcher has dealt with the last report. One that ignores us is waited for once."""
        deadline = time.monotonic() + PATIENCE
        while self._ignored <= self._answered() < self._reported:
            if time.monotonic() > deadline:
                self._ignored = self._reported
                return
            time.sleep(0.01)

    def _ended(self) -> int:
        with suppress(OSError):
            return os.path.getsize(self._path(ENDED))
        return 0

    def _answered(self) -> int:
        with suppress(OSError, ValueError), open(self._path(ANSWERED), encoding="ascii") as file:
            return int(file.read())
        return 0

    def _report(self, event: str, output_dir: str, step: int, **details: Any) -> None:
        folder, host = os.path.realpath(output_dir), socket.gethostname()
        report = {"event": event, "folder": folder, "step": int(step), "host": host, **details}
        with suppress(OSError), open(self._path(REPORTS), "ab", buffering=0) as file:
            file.write(json.dumps(report).encode() + b"\n")
            self._reported = file.tell()

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)
