"""The demo's training command. With no torch, it writes what a recorded Trainer wrote.

Its first launch replays a run that went to NaN, and a resumed one the same run without the fault.
"""

import importlib
import json
import os
import shutil
import socket
import sys
import time
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

from watcher.model.snapshot import CALLBACK_LOG, STATE_FILE

MAX_STEPS, SAVE_STEPS = 300, 50
_SAVE_TOTAL_LIMIT = 2
_STEP_SECONDS = 0.015

History = list[dict[str, Any]]


def recorded(name: str) -> History:
    file = resources.files("watcher.cli") / "demo_runs" / f"{name}.json"
    history: History = json.loads(file.read_text())
    return history


def save(run: Path, history: History, step: int) -> None:
    rows = [row for row in history if row["step"] <= step]
    state = {"global_step": step, "log_history": rows, "max_steps": MAX_STEPS}
    checkpoint = run / f"checkpoint-{step}"
    checkpoint.mkdir(parents=True, exist_ok=True)
    (checkpoint / STATE_FILE).write_text(json.dumps(state, indent=2))


class Replay:
    """Speaks to `watcher run` as the patched Trainer does."""

    def __init__(self, run: Path) -> None:
        self._run = run
        process = importlib.import_module("_watcher_job.job_process").JobProcess.attach("trainer")
        attempts = importlib.import_module("_watcher_job.attempt")
        self._attempt = attempts.Attempt(process, str(run), {})
        plan = self._attempt.take_plan(resumes_itself=False)
        checkpoint = plan.checkpoint if plan else None
        self.lr_scale: float = (plan and plan.lr_scale) or 1.0
        self.step = int(checkpoint.rpartition("-")[2]) if checkpoint else 0
        self._launch = os.urandom(6).hex()

    def train(self, history: History, before_step: Callable[[int], None]) -> None:
        try:
            self._train(history, before_step)
        except BaseException as error:
            self._attempt.ended(self.step, error)
            raise
        self._attempt.ended(self.step, None)

    def _train(self, history: History, before_step: Callable[[int], None]) -> None:
        self._run.mkdir(parents=True, exist_ok=True)
        self._log("start", pid_namespace=os.readlink("/proc/self/ns/pid"), started_at=_started_at())
        first_step = self.step + 1
        self._attempt.began(self.step, max_steps=MAX_STEPS, lr_scale=self.lr_scale)
        while self.step < MAX_STEPS:
            before_step(self.step + 1)
            self.step += 1
            if self.step == first_step:
                self._attempt.stepped(self.step, None, self.lr_scale)
            for row in history:
                if row["step"] == self.step:
                    self._log("log", logs={k: v if v == v else "NaN" for k, v in row.items()})
            if self.step % SAVE_STEPS == 0:
                self._save(history)
        self._log("end")

    def _save(self, history: History) -> None:
        self._attempt.link.wait_for_answer()
        save(self._run, history, self.step)
        oldest = self.step - _SAVE_TOTAL_LIMIT * SAVE_STEPS
        shutil.rmtree(self._run / f"checkpoint-{oldest}", ignore_errors=True)
        if self._attempt.link.keeps:
            self._attempt.saved(self.step)

    def _log(self, event: str, **fields: Any) -> None:
        origin = {"host": socket.gethostname(), "pid": os.getpid(), "launch": self._launch}
        progress = {"time": time.time(), "step": self.step, "max_steps": MAX_STEPS}
        with open(self._run / CALLBACK_LOG, "a", encoding="ascii") as log:
            print(json.dumps({"v": 1, "event": event, **origin, **progress, **fields}), file=log)


def _started_at() -> float:
    import psutil

    return psutil.Process().create_time()


def main(run: str) -> None:
    replay = Replay(Path(run))
    history = recorded("healthy" if replay.step else "nan")
    losses = {row["step"]: row["loss"] for row in history if "loss" in row}

    def before_step(step: int) -> None:
        time.sleep(_STEP_SECONDS)
        if step % 25 == 0 and step in losses:
            print(f"step {step} of {MAX_STEPS}: loss {losses[step]:.3f}", flush=True)

    replay.train(history, before_step)


if __name__ == "__main__":
    main(sys.argv[1])
