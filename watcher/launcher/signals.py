"""Makes each signal reach the job exactly once.

The job stays in watcher's process group, so that the terminal's keys, `kill %1` and Slurm reach
it as they always do. Only a signal meant for watcher alone is passed on. The relay is in the
group too, and a signal that it did not get is such a one.
"""

import os
import resource
import select
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

_PASSED_ON = "SIGHUP SIGINT SIGQUIT SIGTERM SIGUSR1 SIGUSR2 SIGALRM SIGXCPU SIGURG"
_SAME_SIGNAL = 0.3  # seconds between watcher's copy and the relay's

Received = tuple[signal.Signals, float]  # with its wall-clock time


class Signals:
    def __init__(self) -> None:
        """Begin to listen. Call it from the main thread."""
        every = [signal.Signals[name] for name in _PASSED_ON.split()]
        # One that is ignored, as under nohup, must be inherited so.
        self.handled = [each for each in every if signal.getsignal(each) is not signal.SIG_IGN]
        self.received: list[Received] = []
        # Is given the signal, when it came, and whether the whole group got it.
        self.deliver: Callable[[int, float, bool], None] | None = None
        # Nothing is passed on while this is held, as when one job gives way to the next.
        self.delivery_lock = threading.Lock()
        self._ours, writer = os.pipe()
        self._relays, self.relay_pipe = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for each in self.handled:
            signal.signal(each, lambda *_: None)
        threading.Thread(target=self._listen, name="signals", daemon=True).start()

    def _listen(self) -> None:
        waiting: list[tuple[int, float]] = []
        at_relay: dict[int, float] = {}
        while True:
            ready = select.select([self._ours, self._relays], [], [], 0.02 if waiting else None)[0]
            now = time.monotonic()
            for pipe in ready:
                for number in filter(self.handled.__contains__, os.read(pipe, 256)):
                    if pipe == self._relays:
                        at_relay[number] = now
                    else:
                        self.received.append((signal.Signals(number), time.time()))
                        waiting.append((number, now))
            for number, at in list(waiting):
                to_group = at_relay.get(number, -_SAME_SIGNAL) > at - _SAME_SIGNAL
                with self.delivery_lock:
                    if self.deliver and (to_group or now - at > _SAME_SIGNAL):
                        waiting.remove((number, at))
                        self.deliver(number, at, to_group)


def exit_like(status: int) -> NoReturn:
    """Exit with a child's status, or die of the same signal, since a shell tells the two apart.

    Threads that are stuck on a mount or a server are not waited for.
    """
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # it would replace the job's
        with suppress(OSError, ValueError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)
