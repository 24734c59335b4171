"""Starts the command and waits for it. This much must work whatever becomes of the rest."""

import os
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from watcher.launcher.channel import Channel
from watcher.launcher.injected.link import Resume
from watcher.launcher.job import Job
from watcher.launcher.options import Options, new_state_folder
from watcher.launcher.output import Output
from watcher.launcher.signals import Signals
from watcher.model.text import printable

PREFIX = "watcher: "  # of each line of ours among the job's output


def say(*lines: str, apart: bool = False) -> None:
    """`apart`: the job may be in the middle of a line, as with a progress bar."""
    text = "\n" * apart + "".join(f"{PREFIX}{printable(line)}\n" for line in lines)
    with suppress(OSError, ValueError, AttributeError):  # the last: there is no stderr
        sys.stderr.write(text)
        sys.stderr.flush()


class Launcher:
    def __init__(self, options: Options) -> None:
        self.options = options
        while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
            pass  # a closed stream's number must not go to a pipe of ours
        os.close(spare)
        self.signals = Signals()
        self.resumes: Mapping[str, Resume] = {}
        self.output: Output | None = None
        self.channel: Channel | None = None
        self.state_dir = ""
        try:
            self.output = Output(self.signals.relay_pipe, self.signals.handled)
            self.state_dir = new_state_folder(options.settings.state_dir)
            self.channel = Channel(os.path.join(self.state_dir, "job"))
        except OSError as error:
            say(f"cannot watch this command: {error}")

    def launch(self, resumes: Mapping[str, Resume]) -> None:
        """Raises OSError."""
        options, channel = self.options, self.channel
        if channel:
            channel.plan(resumes, keeps=options.heals)
        elif resumes:
            raise OSError("it would not resume")
        self.resumes = resumes
        with self.signals.delivery_lock:
            self.job = Job(options.command, str(channel.folder) if channel else None, self.output)
            self.signals.deliver = self.job.deliver

    def wait(self, supervise: Callable[["Launcher"], None]) -> int:
        """Returns the last launch's status, which is negative for a signal."""
        try:
            if self.channel:
                supervise(self)
        except Exception as error:
            say(f"watching has failed, and training goes on: {type(error).__name__}: {error}")
        while self.poll() is None:
            if self.channel:
                self.channel.answer_all()
            time.sleep(0.1)
        self.take_tail()
        return self.job.process.returncode

    def poll(self) -> int | None:
        if self.output:
            with suppress(OSError):
                self.output.maintain()
        return self.job.process.poll()

    def take_tail(self) -> bytes:
        lines = self.output.take_tail().splitlines(keepends=True) if self.output else []
        return b"".join(line for line in lines if not line.startswith(PREFIX.encode()))
