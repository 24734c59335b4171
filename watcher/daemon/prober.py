"""The thread that probes the memory of the host and of its training processes."""

import threading

import structlog

from watcher.daemon.reports import Inbox
from watcher.jobs.probes.host import Probes
from watcher.model.snapshot import Snapshot

_FASTEST_PROBE = 1.0

log = structlog.get_logger()


class Prober(threading.Thread):
    """Measures the memory of the host and of the runs in progress, and reports it."""

    def __init__(self, active: dict[str, Snapshot], interval: float, inbox: Inbox) -> None:
        super().__init__(name="prober", daemon=True)
        self._active = active
        self._interval = max(interval, _FASTEST_PROBE)
        self._inbox = inbox
        self._stopping = threading.Event()

    def stop(self) -> None:
        self._stopping.set()

    def run(self) -> None:
        probes, blind = Probes(), None
        while not self._stopping.wait(self._interval):
            try:
                readings = probes.read({p: seen.process for p, seen in self._active.copy().items()})
            except Exception:
                log.exception("probing the host failed")
                continue
            if readings.blind and readings.blind != blind:
                log.info("GPU memory is not probed", cause=(blind := readings.blind))
            self._inbox.put(readings)
