"""Lets the job's output through unchanged, and knows how it ended."""

import os
import signal
import socket
import stat
import subprocess
import sys
import termios
from collections.abc import Sequence
from contextlib import suppress

from watcher.launcher import relay

_STDOUT, _STDERR = 1, 2
_PATIENCE = 5.0  # a reader that takes nothing, such as a pager, holds the relay up


class Output:
    """A file is left to the job, and read back. A terminal or pipe gets one of its kind between.

    Standard output goes the same way only if it shares its place, which keeps the two in order.
    """

    def __init__(self, signal_pipe: int, signals: Sequence[int]) -> None:
        self.stdout: int | None = None
        self.stderr: int | None = None
        self.is_closed = False  # whoever read it has gone
        self._signal_pipe, self._signals = signal_pipe, signals
        self._source, self._file = -1, _reopen_file()
        self._start = os.fstat(_STDERR).st_size
        if self._file is None:
            self._source, self.stderr = _terminal() if os.isatty(_STDERR) else os.pipe()
            with suppress(OSError):
                self.stdout = self.stderr if os.path.sameopenfile(_STDOUT, _STDERR) else None
        self._start_relay()

    def maintain(self) -> None:
        """This end of the pipe is held open, so a relay that was killed only needs replacing."""
        if self.is_closed or (status := self._relay.poll()) is None:
            return
        self._requests.close()
        if status == 0:
            self.is_closed = True
            os.close(self._source)
        else:
            self._start_relay()

    def take_tail(self) -> bytes:
        """The end of what was written since the last call, once it has been passed on."""
        with suppress(OSError, ValueError):
            if self._file is not None:
                start, self._start = self._start, os.fstat(self._file).st_size
                start = max(start, self._start - relay.TAIL_BYTES)
                return os.pread(self._file, max(0, self._start - start), start)
            self._requests.sendall(b"?")
            with self._requests.makefile("rb") as reply:
                return reply.read(int(reply.read(8)))
        return b""

    def _start_relay(self) -> None:
        self._requests, theirs = socket.socketpair()
        self._requests.settimeout(_PATIENCE)
        descriptors = [self._source, theirs.fileno(), self._signal_pipe]
        arguments = [str(int(each)) for each in (*descriptors, *self._signals)]
        # It inherits the mask, and lifts it once it has its handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
        try:
            self._relay = subprocess.Popen(
                [sys.executable, "-I", "-S", relay.__file__, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[each for each in descriptors if each >= 0],
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()


def _reopen_file() -> int | None:
    with suppress(OSError):
        if stat.S_ISREG(os.fstat(_STDERR).st_mode):
            return os.open(f"/proc/self/fd/{_STDERR}", os.O_RDONLY)
    return None


def _terminal() -> tuple[int, int]:
    ours, theirs = os.openpty()
    modes = termios.tcgetattr(_STDERR)
    modes[1] &= ~termios.OPOST  # the real terminal does that
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    relay.copy_size(ours)
    return ours, theirs
