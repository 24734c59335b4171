"""A process beside the job that passes its output on, so that it goes on if watcher is killed.

It also tells which signals it got: those were sent to the whole group or Slurm step, so the job
has had them too. Run as a script, with the standard library only, since it must start at once.

Arguments: the descriptors of the output (-1 for none), of requests for its tail, and for signal
numbers; then the signals.
"""

import fcntl
import os
import select
import signal
import sys
import termios
import time
from typing import Any

HELD_BYTES = 8 * 1024**2  # of output that watcher has yet to ask for
_LITTLE_BYTES, _GATHERING = 1024, 0.002
_STDERR = 2
_OUTPUT_FLAGS, _LOCAL_FLAGS = 1, 3  # in a terminal's modes
_TIOCGPTPEER = 0x5441  # opens the other end of a pseudo-terminal
_LOOK_AT_MODES_EVERY = 0.1
_TIME_TO_TAKE_A_KEY = 0.05


def main(source: int, requests: int, signal_pipe: int, *signals: int) -> None:
    os.set_blocking(signal_pipe, False)
    signal.set_wakeup_fd(signal_pipe, warn_on_full_buffer=False)
    for number in signals:
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGWINCH, lambda *_: _copy_size(source))
    keyboard = Keyboard(source) if source >= 0 and os.isatty(source) else None
    if keyboard:
        signal.signal(signal.SIGCONT, lambda *_: keyboard.resume())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    sys.unraisablehook = lambda _: None
    sys.stderr = None  # a signal that the launcher is no longer there to hear is no error

    tail, inputs = bytearray(), [each for each in (source, requests) if each >= 0]
    passed_since_request = 0
    while inputs:
        ready = keyboard.serve_until(inputs) if keyboard else select.select(inputs, [], [])[0]
        # Output comes first, so that a tail is complete, unless a leftover process never pauses.
        if source in ready and passed_since_request < HELD_BYTES:
            if not (chunk := _read(source)):
                inputs.remove(source)
            elif not _write(_STDERR, chunk):
                return  # so the job meets the same closed pipe or terminal
            passed_since_request += len(chunk) if requests in ready else 0
            tail += chunk
            del tail[:-HELD_BYTES]
            if len(chunk) < _LITTLE_BYTES and requests not in ready:
                time.sleep(_GATHERING)  # waking for each line would slow a job that prints many
        else:
            if not (_read(requests) and _write(requests, b"%8d" % len(tail) + tail)):
                inputs.remove(requests)
            tail.clear()
            passed_since_request = 0


class Keyboard:
    """Serves programs that take the terminal which they print to for the one with the keys.

    The job prints to a pseudo-terminal, and reads the real one. curses sets its modes on the
    first, so they are copied to the second. A pager also reads the first, so it is handed the keys
    that nobody else takes.
    """

    def __init__(self, ours: int) -> None:
        self._ours = ours
        self._usual = termios.tcgetattr(_STDERR)
        self._copied = self._first = without_output_processing(self._usual)
        self._keys = -1  # the real terminal, while keys are being handed on

    def serve_until(self, inputs: list[int]) -> list[int]:
        """Return those of the inputs that can be read, once any can."""
        while True:
            keys = [self._keys] if self._keys >= 0 else []
            ready = select.select([*inputs, *keys], [], [], _LOOK_AT_MODES_EVERY)[0]
            try:
                self._copy_modes()
                if self._keys in ready:
                    self._hand_on_keys()
            except (OSError, termios.error):  # a terminal has gone
                self._close_keys()
            if ready := [each for each in ready if each in inputs]:
                return ready

    def resume(self) -> None:
        """Catch up after Ctrl-Z, during which the shell had the terminal."""
        _copy_size(self._ours)
        self._copied = self._first

    def _copy_modes(self) -> None:
        modes = termios.tcgetattr(self._ours)
        if modes == self._copied or not _is_foreground():
            return
        self._copied, real = modes, list(modes)
        real[_OUTPUT_FLAGS] |= self._usual[_OUTPUT_FLAGS] & termios.OPOST
        termios.tcsetattr(_STDERR, termios.TCSANOW, real)
        self._close_keys()
        if not modes[_LOCAL_FLAGS] & termios.ICANON:
            self._keys = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)

    def _hand_on_keys(self) -> None:
        time.sleep(_TIME_TO_TAKE_A_KEY)
        self._copy_modes()
        if self._keys < 0 or not _is_foreground():
            return
        if not _is_readable(self._keys) or self._has_unread_keys():
            self._close_keys()  # the program reads the real terminal
        else:
            os.write(self._ours, os.read(self._keys, 4096))

    def _has_unread_keys(self) -> bool:
        theirs = fcntl.ioctl(self._ours, _TIOCGPTPEER, os.O_RDONLY | os.O_NOCTTY)
        try:
            return _is_readable(theirs)
        finally:
            os.close(theirs)

    def _close_keys(self) -> None:
        keys, self._keys = self._keys, -1
        if keys >= 0:
            os.close(keys)


def without_output_processing(modes: list[Any]) -> list[Any]:
    """Return the modes for the job's terminal. The real one processes the output."""
    changed = list(modes)
    changed[_OUTPUT_FLAGS] &= ~termios.OPOST
    return changed


def _is_readable(descriptor: int) -> bool:
    return bool(select.select([descriptor], [], [], 0)[0])


def _is_foreground() -> bool:
    return os.tcgetpgrp(_STDERR) == os.getpgrp()


def _copy_size(terminal: int) -> None:
    if terminal >= 0 and os.isatty(terminal) and os.isatty(_STDERR):
        termios.tcsetwinsize(terminal, termios.tcgetwinsize(_STDERR))


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 65536)
    except OSError:  # how a pseudo-terminal ends
        return b""


def _write(descriptor: int, data: bytes) -> bool:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
        except OSError:
            return False
    return True


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
