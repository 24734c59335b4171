"""Pings for a dead man's switch, which raises the alarm when they stop."""

import threading
from collections.abc import Callable

import structlog

from watcher.delivery.attempt import attempt
from watcher.delivery.failure import DeliveryError
from watcher.delivery.timing import USUAL, Backoff, Timing
from watcher.settings import Heartbeat

log = structlog.get_logger()


class Pinger:
    def __init__(
        self, heartbeat: Heartbeat, healthy: Callable[[], bool], timing: Timing = USUAL
    ) -> None:
        self._timing = timing
        self._heartbeat = heartbeat
        self._healthy = healthy
        self._stopping = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="heartbeat", daemon=True).start()

    def stop(self) -> None:
        """Stop pinging, without waiting for a ping in flight."""
        self._stopping.set()

    def _run(self) -> None:
        every = self._heartbeat.every
        delays, pause, last_error = Backoff(self._timing), 0.0, ""
        while not self._stopping.wait(min(pause, every, threading.TIMEOUT_MAX)):
            if not self._is_healthy():
                pause = self._timing.first_delay
            elif error := self._ping():
                if str(error) != last_error:
                    log.warning("heartbeat failed", error=str(error))
                pause, last_error = delays.after(error), str(error)
            else:
                delays, pause, last_error = Backoff(self._timing), every, ""

    def _is_healthy(self) -> bool:
        try:
            return self._healthy()
        except Exception:
            return False  # a daemon that cannot tell is not well, but may be again

    def _ping(self) -> DeliveryError | None:
        from watcher.delivery.http import call

        return attempt(
            lambda: call("GET", self._heartbeat.url.reveal()), self._timing.attempt_limit
        )
