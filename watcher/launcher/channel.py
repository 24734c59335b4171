"""The launcher's end of its link to the job: what it injects, plans and hears."""

import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from watcher.launcher.injected.link import ANSWERED, ENDED, PLAN, REPORTS, Resume

_PACKAGE = "_watcher_job"


class Report(msgspec.Struct, kw_only=True):
    event: Literal["start", "save"]
    folder: str
    step: int
    host: str
    pid: int = 0
    stage: int = 0  # how many trainings of this launch had ended
    is_main: bool = True
    several_nodes: bool = False
    lr_scale: float = 1.0
    offset: int = 0  # of its end


class Channel:
    def __init__(self, folder: str) -> None:
        """Makes the folder, which is to lead the job's PYTHONPATH."""
        self.folder = Path(folder)
        self._read = self._answered = 0
        here, package = Path(__file__).parent, self.folder / _PACKAGE
        package.mkdir(parents=True)
        for source in [*(here / "injected").glob("*.py"), here.parent / "callback.py"]:
            place = self.folder if source.name == "sitecustomize.py" else package
            shutil.copyfile(source, place / source.name)
        (self.folder / REPORTS).touch()

    def plan(self, resumes: Mapping[str, Resume], *, keeps: bool) -> None:
        """For the next launch. `keeps`: watcher is to have its turn between two saves."""
        self.answer_all()
        (self.folder / ENDED).unlink(missing_ok=True)
        self._write(PLAN, json.dumps({"resumes": resumes, "keeps": keeps}))

    def new_reports(self) -> list[Report]:
        reports = []
        with suppress(OSError), open(self.folder / REPORTS, "rb") as file:
            file.seek(self._read)
            while (line := file.readline()).endswith(b"\n"):
                self._read += len(line)
                with suppress(ValueError):  # json carries undecodable names
                    reports.append(msgspec.convert(json.loads(line), Report))
                    reports[-1].offset = self._read
        return reports

    def answer(self, offset: int) -> None:
        """Lets the job go on, past the reports up to here."""
        if offset > self._answered:
            with suppress(OSError):
                self._write(ANSWERED, str(offset))
                self._answered = offset

    def answer_all(self) -> None:
        self.new_reports()
        self.answer(self._read)

    def _write(self, name: str, text: str) -> None:
        staging = self.folder / f"{name}.new"
        staging.write_text(text, encoding="ascii")
        os.replace(staging, self.folder / name)
