"""One attempt to send, with a time limit at which its connections are cut."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from watcher.delivery.failure import DeliveryError, from_exception

_UNWINDING = 1.0


def attempt(work: Callable[[], object], limit: float) -> DeliveryError | None:
    """Run `work` for at most `limit` seconds, and return what went wrong."""
    thread = _Attempt(work)
    try:
        thread.start()
    except RuntimeError:
        return DeliveryError("this user may start no more threads")
    thread.join(limit)
    if thread.is_alive():
        thread.cut()
        thread.join(_UNWINDING)
        return DeliveryError(f"no answer in {limit:g} s")
    return thread.error


def cut_at_limit(connection: socket.socket) -> None:
    """Have this thread's attempt shut the connection at its limit.

    Raises TimeoutError if the limit has passed, so that an attempt that was given up sends nothing.
    """
    if isinstance(thread := threading.current_thread(), _Attempt):
        thread.add(connection)


class _Attempt(threading.Thread):
    def __init__(self, work: Callable[[], object]) -> None:
        super().__init__(name="delivery attempt", daemon=True)
        self.error: DeliveryError | None = None
        self._work = work
        self._lock = threading.Lock()
        # Each has a descriptor of its own, since the library may close or rewrap the original.
        self._copies: dict[socket.socket, socket.socket] = {}
        self._is_cut = False

    def run(self) -> None:
        try:
            self._work()
        except Exception as error:
            self.error = from_exception(error)
        finally:
            self.cut()

    def add(self, connection: socket.socket) -> None:
        with self._lock:
            if self._is_cut:
                raise TimeoutError
            if connection not in self._copies:
                self._copies[connection] = socket.socket(fileno=socket.dup(connection.fileno()))

    def cut(self) -> None:
        """Wake whatever waits on the connections, and refuse any more."""
        with self._lock:
            self._is_cut = True
            for copy in self._copies.values():
                with copy, suppress(OSError):
                    copy.shutdown(socket.SHUT_RDWR)
            self._copies.clear()
