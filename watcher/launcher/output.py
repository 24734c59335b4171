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

PREFIX = "watcher: "  # of each line of ours among the job's output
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
        self._looked_at, self._activity = self._start, (0, 0)
        self._start_relay()

    def has_grown(self) -> bool:
        """Return whether the job has printed anything since the last call."""
        import psutil

        with suppress(OSError, psutil.Error):
            passed = psutil.Process(self._relay.pid).io_counters().write_chars
            apart = 0 if os.path.sameopenfile(_STDOUT, _STDERR) else os.fstat(_STDOUT).st_size
            before, self._activity = self._activity, (passed, apart)
            if self._file is None or before != self._activity:
                return before != self._activity
            start, self._looked_at = self._looked_at, os.fstat(self._file).st_size
            return bool(self._read_back(start, self._looked_at).strip())
        return False

    def maintain(self) -> None:
        """Replace a relay that was killed. The job never notices, as this end stays open."""
        if self.is_closed or (status := self._relay.poll()) is None:
            return
        self._requests.close()
        if status == 0:
            self.is_closed = True
            os.close(self._source)
        else:
            self._start_relay()

    def take_tail(self) -> bytes:
        """Return the end of what the job wrote since the last call, once it is passed on."""
        with suppress(OSError, ValueError):
            if self._file is not None:
                start, self._start = self._start, os.fstat(self._file).st_size
                return self._read_back(start, self._start)
            self._requests.sendall(b"?")
            with self._requests.makefile("rb") as reply:
                return reply.read(int(reply.read(8)))
        return b""

    def _read_back(self, start: int, end: int) -> bytes:
        """Return the end of this stretch of the file, without watcher's own lines."""
        assert self._file is not None
        start = max(start, end - relay.TAIL_BYTES)
        lines = os.pread(self._file, max(0, end - start), start).splitlines(keepends=True)
        return b"".join(line for line in lines if not line.startswith(PREFIX.encode()))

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
    modes = relay.without_output_processing(termios.tcgetattr(_STDERR))
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    relay.copy_size(ours)
    return ours, theirs
