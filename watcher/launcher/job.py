"""One launch of the command, and the processes that came of it."""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from watcher.launcher.output import Output
from watcher.model.job import NOTICES

if TYPE_CHECKING:
    import psutil

_MARK = "WATCHER_LAUNCH"  # in the environment, where it outlives a process's parent
_GRACE = 10.0
_TRACKER = "wandb"  # its service polls and handles signals whatever becomes of training
_LONGEST_DEATH = 120.0  # a driver can take a while to free a GPU


class Job:
    def __init__(self, command: Sequence[str], injected: str | None, output: Output | None) -> None:
        """Start the command. Raises OSError."""
        self._mark = os.urandom(8).hex()
        self._known: set[psutil.Process] = set()
        environment = os.environ | {_MARK: self._mark}
        if injected:
            paths = filter(None, (injected, os.environ.get("PYTHONPATH")))
            environment["PYTHONPATH"] = os.pathsep.join(paths)
        self.process = subprocess.Popen(
            command,
            env=environment,
            stdout=output.stdout if output else None,
            stderr=output.stderr if output else None,
            close_fds=False,  # MPI and Slurm hand some down
        )
        self.started_at = time.monotonic()

    def deliver(self, number: int, at: float, to_group: bool) -> None:
        """Pass on a signal that watcher got, unless the job has had it too.

        A request to save goes to the processes that handle it, since it would kill a torchrun or
        a shell that stands before them. If no rank of a torchrun handles it, it is dropped.
        """
        with suppress(OSError):
            in_group = at > self.started_at and os.getpgid(self.process.pid) == os.getpgrp()
            if to_group and in_group:
                return
            handlers = self._outermost_handlers(number) if number in NOTICES else []
            for pid in handlers:
                with suppress(OSError):
                    os.kill(pid, number)
            if not (handlers or (number in NOTICES and self._launches_ranks())):
                self.process.send_signal(number)

    def processes(self, *, with_trackers: bool = False) -> "list[psutil.Process]":
        """Return the command's process and its descendants, by default without a tracker's."""
        import psutil

        found: list[psutil.Process] = []
        with suppress(psutil.Error):
            if self.process.returncode is None:
                command = psutil.Process(self.process.pid)
                found = [command, *command.children(recursive=True)]
        trackers: set[psutil.Process] = set()
        for each in () if with_trackers else found[1:]:
            with suppress(psutil.Error):
                if each.name().startswith(_TRACKER) and "agent" not in each.cmdline():
                    trackers.update([each, *each.children(recursive=True)])
        return [each for each in found if each not in trackers]

    def _launches_ranks(self) -> bool:
        import psutil

        with suppress(psutil.Error, ValueError):
            command, *others = ("LOCAL_RANK" in each.environ() for each in self.processes())
            return any(others) and not command
        return False

    def _outermost_handlers(self, number: int) -> list[int]:
        """Return the pids that handle a signal, without loaders that only inherit a handler."""
        import psutil

        handlers = [each for each in self.processes() if _handles(each.pid, number)]
        with suppress(psutil.Error):
            return [each.pid for each in handlers if set(handlers).isdisjoint(each.parents())]
        return []

    def note_descendants(self) -> None:
        """Remember the job's processes, since one may lose both its parent and its environment."""
        import psutil

        self._known = set(filter(_is_alive, self._known))
        with suppress(psutil.Error):
            if self.process.returncode is None:  # not yet reaped, so the pid is still ours
                self._known.add(psutil.Process(self.process.pid))
        for each in list(self._known):
            with suppress(psutil.Error):
                if each.parent() not in self._known:
                    self._known.update(each.children(recursive=True))

    def end(self) -> bool:
        """End every process of the job, and return whether all are gone.

        Signalling a process group would miss torchrun's workers.
        """
        import psutil

        began, asked = time.monotonic(), set()
        while alive := self._survivors():
            waited = time.monotonic() - began
            if waited > _LONGEST_DEATH:
                return False
            for each in alive:
                with suppress(psutil.Error):  # which also refuses a pid that has been reused
                    if waited > _GRACE:
                        each.kill()
                    elif each not in asked:
                        each.terminate()
                        each.send_signal(signal.SIGCONT)
            asked |= alive
            time.sleep(0.1)
        self.process.wait()
        return True

    def _survivors(self) -> "set[psutil.Process]":
        import psutil

        for each in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if each.environ().get(_MARK) == self._mark:
                    self._known.add(each)
        self.note_descendants()
        return set(filter(_is_alive, self._known))


def _handles(pid: int, number: int) -> bool:
    with suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        masks = [int(line.split()[1], 16) for line in status if line.startswith(b"SigCgt:")]
        return any(mask >> (number - 1) & 1 for mask in masks)
    return False


def _is_alive(process: "psutil.Process") -> bool:
    import psutil

    with suppress(psutil.Error):
        # The main thread can be a zombie while the others still hold the GPU.
        is_gone = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return process.is_running() and not is_gone
    return False
