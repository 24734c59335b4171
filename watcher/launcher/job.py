"""One launch of the command, and the processes that came of it."""

import os
import secrets
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from watcher.launcher.output import Output

if TYPE_CHECKING:
    import psutil

_MARK = "WATCHER_LAUNCH"  # in the environment, where it outlives a process's parent
_GRACE = 10.0
_LONGEST_DEATH = 120.0  # a driver can take a while to free a GPU


class Job:
    def __init__(self, command: Sequence[str], injected: str | None, output: Output | None) -> None:
        """Raises OSError if the command cannot be started."""
        self._mark = secrets.token_hex(8)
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
        with suppress(OSError):
            in_group = at > self.started_at and os.getpgid(self.process.pid) == os.getpgrp()
            if not (to_group and in_group):
                self.process.send_signal(number)

    def note_descendants(self) -> None:
        """For those that will lose both their parent and their environment."""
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
        """Returns whether all are gone. A process group would miss torchrun's workers."""
        import psutil

        began, asked = time.monotonic(), set()
        while alive := self._processes():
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

    def _processes(self) -> "set[psutil.Process]":
        import psutil

        for each in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if each.environ().get(_MARK) == self._mark:
                    self._known.add(each)
        self.note_descendants()
        return set(filter(_is_alive, self._known))


def _is_alive(process: "psutil.Process") -> bool:
    import psutil

    with suppress(psutil.Error):
        # The main thread can be a zombie while the others still hold the GPU.
        is_gone = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return process.is_running() and not is_gone
    return False
