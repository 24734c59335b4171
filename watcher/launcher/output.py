"""Lets the job's output through unchanged, and reads it as it passes."""

import os
import re
import signal
import socket
import stat
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from watcher.launcher import relay

PREFIX = "watcher: "  # of each line of ours among the job's output
_OWN_LINES = re.compile(rb"^%s.*\n" % PREFIX.encode(), re.MULTILINE)
_STDOUT, _STDERR = 1, 2
_TAIL_BYTES = 1024 * 1024
_READ_EVERY = 0.2
_REST = 4  # times as long as a read took, so that a flood of output cannot take a core
_PATIENCE = 5.0  # a reader that takes nothing, such as a pager, holds a relay up


class Output:
    """The job's two streams. They count as one if they share a place, which keeps them in order."""

    def __init__(self, signal_pipe: int, signals: Sequence[int]) -> None:
        errors = _Stream(_STDERR, signal_pipe, signals)
        is_shared = os.path.sameopenfile(_STDOUT, _STDERR)
        self._streams = [errors] if is_shared else [_Stream(_STDOUT, signal_pipe, signals), errors]
        self.stdout, self.stderr = self._streams[0].for_job, errors.for_job
        self._tail, self._has_grown = bytearray(), False
        self._copy: Callable[[int, bytes], None] = lambda *_: None
        self._reading = threading.Lock()

    @property
    def is_closed(self) -> bool:
        """Whether whoever read the output has gone."""
        return any(each.is_closed for each in self._streams)

    def maintain(self) -> None:
        for each in self._streams:
            each.maintain()

    def follow(self, copy: Callable[[int, bytes], None]) -> None:
        """Hand all output to `copy`, with its stream's index, from another thread."""
        self._copy = copy
        threading.Thread(target=self._keep_reading, name="output", daemon=True).start()

    def has_grown(self) -> bool:
        """Return whether the job has printed anything since the last call."""
        has_grown, self._has_grown = self._has_grown, False
        return has_grown

    def catch_up(self) -> None:
        """Wait until what the job has written so far is passed on and read."""
        reader = threading.Thread(target=self._read, daemon=True)
        reader.start()
        reader.join(_PATIENCE)

    def take_tail(self) -> bytes:
        """Return the end of what went to standard error's place since the last call."""
        self.catch_up()
        tail, self._tail = self._tail, bytearray()
        return bytes(tail)

    def _keep_reading(self) -> None:
        while True:
            began = time.thread_time()
            self._read()
            time.sleep(max(_READ_EVERY, _REST * (time.thread_time() - began)))

    def _read(self) -> None:
        with self._reading:
            for index, stream in enumerate(self._streams):
                data = stream.take()
                self._has_grown |= bool(data) and not data.isspace()
                self._copy(index, data)
            self._tail += data[-_TAIL_BYTES:]
            del self._tail[:-_TAIL_BYTES]


class _Stream:
    """A file is left to the job, and read back. A terminal or pipe gets one of its kind between."""

    def __init__(self, descriptor: int, signal_pipe: int, signals: Sequence[int]) -> None:
        self.for_job: int | None = None  # `None` is watcher's own
        self.is_closed = False
        self._descriptor, self._signal_pipe, self._signals = descriptor, signal_pipe, signals
        self._source, self._file = -1, _reopen_file(descriptor)
        self._offset = os.fstat(descriptor).st_size
        self._relay: subprocess.Popen[bytes] | None = None
        if self._file is None:
            is_terminal = os.isatty(descriptor)
            self._source, self.for_job = _terminal(descriptor) if is_terminal else os.pipe()
        if self._file is None or descriptor == _STDERR:  # one relay must listen for signals
            self._start_relay()

    def maintain(self) -> None:
        """Replace a relay that was killed. The job never notices, as this end stays open."""
        if self.is_closed or not self._relay or (status := self._relay.poll()) is None:
            return
        if status == 0:
            self.is_closed = True
            os.close(self._source)
        else:
            self._start_relay()

    def take(self) -> bytes:
        """Return what the job wrote since the last call. After a flood, it starts with a gap."""
        with suppress(OSError, ValueError):
            if self._file is None:
                requests = self._requests
                requests.sendall(b"?", socket.MSG_NOSIGNAL)
                with requests.makefile("rb") as reply:
                    data = reply.read(int(reply.read(8)))
            else:
                start, self._offset = self._offset, os.fstat(self._file).st_size
                start = max(start, self._offset - relay.HELD_BYTES)
                data = os.pread(self._file, max(0, self._offset - start), start)
            gap = b"\0" * (len(data) == relay.HELD_BYTES)
            return gap + (data if self._file is None else _OWN_LINES.sub(b"", data))
        return b""

    def _start_relay(self) -> None:
        self._requests, theirs = socket.socketpair()
        descriptors = [self._source, theirs.fileno(), self._signal_pipe]
        arguments = [str(int(each)) for each in (*descriptors, *self._signals)]
        # It inherits the mask, and lifts it once it has its handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
        try:
            self._relay = subprocess.Popen(
                [sys.executable, "-I", "-S", relay.__file__, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._descriptor,
                pass_fds=[each for each in descriptors if each >= 0],
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()


def _reopen_file(descriptor: int) -> int | None:
    with suppress(OSError):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            return os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
    return None


def _terminal(real: int) -> tuple[int, int]:
    ours, theirs = os.openpty()
    modes = relay.without_output_processing(termios.tcgetattr(real))
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    termios.tcsetwinsize(ours, termios.tcgetwinsize(real))
    return ours, theirs
