"""Makes an incident of an exception in watcher's own code, so that silence can be trusted."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import structlog

from watcher.daemon.host_incidents import HostIncidents
from watcher.model.clock import Clock
from watcher.model.incident import internal_error

_PREFIX = "error "

log = structlog.get_logger()


class InternalErrors:
    """Reports errors as the host's incidents, since a run's own ledger may be what fails."""

    def __init__(self, host_incidents: HostIncidents, clock: Clock) -> None:
        self._clock = clock
        self._host_incidents = host_incidents
        self._failed_at = dict.fromkeys(host_incidents.open_under(_PREFIX), self._clock.monotonic())

    def failed(self, subject: str, error: Exception, now: float, *, retry: bool = False) -> bool:
        """Report a failure, and return whether it is the first. `retry` only logs a first one."""
        first, cause = subject not in self._failed_at, f"{type(error).__name__}: {error}"
        self._failed_at[subject] = self._clock.monotonic()
        if first:
            log.error("judging failed", subject=subject, exc_info=error)
        if not (first and retry):
            fault = internal_error(f"Watcher cannot judge {subject}: it raised {cause}.")
            self._host_incidents.report(_PREFIX + subject, subject, fault, now)
        return first

    def resolve(self, quiet_for: float, is_judged: Callable[[str], bool], now: float) -> None:
        """End the incidents of errors that have not come back for a while."""
        for subject, failed_at in list(self._failed_at.items()):
            if self._clock.monotonic() - failed_at > quiet_for and is_judged(subject):
                del self._failed_at[subject]
                self._host_incidents.report(_PREFIX + subject, subject, None, now)

    @contextmanager
    def contained(self, subject: str, now: float) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failed(subject, error, now)
