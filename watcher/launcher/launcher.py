"""Starts the command and waits for it. This much must work whatever becomes of the rest."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from watcher.launcher.job import Job
from watcher.launcher.job_link import JobLink
from watcher.launcher.options import Options
from watcher.launcher.output import PREFIX, Output
from watcher.launcher.signals import Received, Signals
from watcher.launcher.state_folders import open_state
from watcher.model.text import printable

if TYPE_CHECKING:
    from watcher.launcher.injected.records import Plan
    from watcher.launcher.liveness import Liveness


def say(*lines: str, apart: bool = False) -> None:
    """Print among the job's output. `apart` begins a new line first, as after a progress bar."""
    text = "\n" * apart + "".join(f"{PREFIX}{printable(line)}\n" for line in lines)
    with suppress(OSError, ValueError, AttributeError):  # the last: there is no stderr
        sys.stderr.write(text)
        sys.stderr.flush()


class Exit(NamedTuple):
    """How a launch ended."""

    status: int  # negative for a signal
    tail: bytes  # the end of the job's output
    received: tuple[Received, ...]


class Launcher:
    def __init__(self, options: Options) -> None:
        self.options = options
        while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
            pass  # a closed stream's number must not go to a pipe of ours
        os.close(spare)
        self.signals = Signals()
        self.plans: Sequence[Plan] = ()  # of the present launch
        self.output: Output | None = None
        self.link: JobLink | None = None
        self.state_dir = ""
        self.began_at = time.time()
        self._life: Liveness | None = None
        self._exit: Exit | None = None
        self._outlived: tuple[Received, ...] = ()
        try:
            self.output = Output(self.signals.relay_pipe, self.signals.handled)
            self.state_dir, self.link = open_state(options.settings.state_dir)
        except OSError as error:
            say(f"cannot watch this command: {error.strerror}")

    def launch(self, plans: Sequence[Plan], command: Sequence[str] | None = None) -> None:
        """Start the user's command, or the given form of it. Raises OSError."""
        options, link = self.options, self.link
        if link:
            keeps = options.heals or any(each.keep_last_good for each in options.settings.watch)
            link.prepare(plans, keeps=keeps, heals=options.heals)
        elif plans:
            raise OSError("it would not resume")
        self.plans = plans
        with self.signals.delivery_lock:
            injected = str(link.folder) if link else None
            self.job = Job(command or options.command, injected, self.output)
            self._life, self._exit = None, None
            self.signals.deliver = self.job.deliver

    def wait(self, supervise: Callable[[Launcher], None]) -> int:
        """Supervise the job to its end, and return the last launch's status."""
        try:
            if self.link:
                supervise(self)
        except Exception as error:
            say(f"watching has failed, and training goes on: {type(error).__name__}: {error}")
        while self.poll() is None:
            if self.link:
                self.link.answer_all()
            time.sleep(0.1)
        self.take_tail()
        if self.link:
            self.link.close()
        return self.job.process.returncode

    def poll(self) -> int | None:
        if self.output:
            with suppress(OSError):
                self.output.maintain()
        return self.job.process.poll()

    def take_tail(self) -> bytes:
        return self.output.take_tail() if self.output else b""

    @property
    def life(self) -> Liveness:
        """The signs of life of the present launch."""
        from watcher.launcher.liveness import Liveness  # not needed to start the job

        if self._life is None:
            self._life = Liveness(self.job, self.output.has_grown if self.output else bool)
        return self._life

    def exit(self) -> Exit:
        """Return how the present launch ended. Call it only once `poll` has given a status."""
        if self._exit is None:
            self._exit = Exit(self.job.process.wait(), self.take_tail(), self._received())
        return self._exit

    def is_asked_to_end(self, progressed_at: float | None) -> bool:
        """Return whether a signal has told the job to stop. The time is that of its last step."""
        from watcher.jobs.state import is_asked_to_end  # not needed to start the job

        return is_asked_to_end(self._received(), progressed_at, time.time())

    def forget_signals(self) -> None:
        """Note that the launch which has exited had got over its signals, and died of a fault."""
        self._outlived += self.exit().received

    def _received(self) -> tuple[Received, ...]:
        self.poll()
        closed = [(signal.SIGPIPE, time.time())] if self.output and self.output.is_closed else []
        return (*(each for each in self.signals.received if each not in self._outlived), *closed)
