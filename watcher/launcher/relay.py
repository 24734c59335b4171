"""A process beside the job that passes its output on, so that it goes on if watcher is killed.

It also tells which signals it got: those were sent to the whole group or Slurm step, so the job
has had them too. Run as a script, with the standard library only, since it must start at once.

Arguments: the descriptors of the output (-1 for none), of requests for its tail, and for signal
numbers; then the signals.
"""

import os
import select
import signal
import sys

TAIL_BYTES = 1024 * 1024
_STDERR = 2


def main(source: int, requests: int, signal_pipe: int, *signals: int) -> None:
    os.set_blocking(signal_pipe, False)
    signal.set_wakeup_fd(signal_pipe, warn_on_full_buffer=False)
    for number in signals:
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGWINCH, lambda *_: copy_size(source))
    signal.signal(signal.SIGCONT, lambda *_: copy_size(source))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    sys.unraisablehook = lambda _: None
    sys.stderr = None  # a signal that the launcher is no longer there to hear is no error

    tail, inputs = bytearray(), [each for each in (source, requests) if each >= 0]
    passed_since_request = 0
    while inputs:
        ready = select.select(inputs, [], [])[0]
        # Output comes first, so that a tail is complete, unless a leftover process never pauses.
        if source in ready and passed_since_request < TAIL_BYTES:
            if not (chunk := _read(source)):
                inputs.remove(source)
            elif not _write(_STDERR, chunk):
                return  # so the job meets the same closed pipe or terminal
            passed_since_request += len(chunk) if requests in ready else 0
            tail += chunk
            del tail[:-TAIL_BYTES]
        else:
            if not (_read(requests) and _write(requests, b"%8d" % len(tail) + tail)):
                inputs.remove(requests)
            tail.clear()
            passed_since_request = 0


def copy_size(terminal: int) -> None:
    if terminal >= 0 and os.isatty(terminal) and os.isatty(_STDERR):
        import termios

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
