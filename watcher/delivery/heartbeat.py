"""Pings for a dead man's switch, which raises the alarm when they stop."""

import threading
from collections.abc import Callable

import structlog

from watcher.delivery.attempt import Backoff, attempt
from watcher.delivery.failure import DeliveryError
from watcher.settings import Heartbeat

_RECHECK = 1.0  # while unhealthy

log = structlog.get_logger()


class Pinger:
    def __init__(self, heartbeat: Heartbeat, healthy: Callable[[], bool]) -> None:
        self._heartbeat = heartbeat
        self._healthy = healthy
        self._stopping = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="heartbeat", daemon=True).start()

    def stop(self) -> None:
        """Does not wait for a ping in flight."""
        self._stopping.set()

    def _run(self) -> None:
        every = self._heartbeat.every
        delays, pause, last_error = Backoff(), 0.0, ""
        while not self._stopping.wait(min(pause, every, threading.TIMEOUT_MAX)):
            if not self._is_healthy():
                pause = _RECHECK
            elif error := self._ping():
                if str(error) != last_error:
                    log.warning("heartbeat failed", error=str(error))
                pause, last_error = delays.after(error), str(error)
            else:
                delays, pause, last_error = Backoff(), every, ""

    def _is_healthy(self) -> bool:
        try:
            return self._healthy()
        except Exception:
            return False  # a daemon that cannot tell is not well, but may be again

    def _ping(self) -> DeliveryError | None:
        from watcher.delivery.http import call

        return attempt(lambda: call("GET", self._heartbeat.url.reveal()))
