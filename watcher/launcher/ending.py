"""How a launch ended, and whether somebody had asked it to."""

import signal
from collections.abc import Sequence
from signal import Signals

from msgspec import Struct

from watcher.model.job import Failure

# What a person, a terminal or a scheduler sends. SIGKILL is as often the kernel's.
_DELIBERATE = "SIGHUP SIGINT SIGQUIT SIGTERM SIGPIPE SIGUSR1 SIGUSR2 SIGXCPU"
DELIBERATE = frozenset(Signals[name] for name in _DELIBERATE.split())
_NOTICES = (signal.SIGUSR1, signal.SIGUSR2)  # these usually mean "save now", and not "stop"
_LONGEST_SHUTDOWN = 1800.0  # a job that lives on for longer has got over the signal
_TIME_TO_REACT = 10.0  # to the signal, for a job whose steps are not known

Received = tuple[Signals, float]  # with its wall-clock time


class Exit(Struct, frozen=True, kw_only=True):
    status: int  # negative for a signal
    at: float
    tail: bytes = b""  # the end of the job's output
    received: tuple[Received, ...] = ()  # by watcher, and so by the job

    @property
    def signal(self) -> Signals | None:
        """The signal that killed the command, which a shell in between turns into a code."""
        number = -self.status if self.status < 0 else self.status - 128
        return next((each for each in Signals if each == number), None)

    @property
    def hidden_failure(self) -> Failure | None:
        """A crash that the output shows and the status does not, as with `| tee`."""
        from watcher.jobs.output.classify import failure_in  # not needed to start the job

        printed = failure_in(self.tail) if self.status == 0 else None
        return printed if printed and printed.certain else None

    def asked_by(self, *, crashed: bool, progressed_at: float | None) -> Signals | None:
        """Return the signal that accounts for this exit, if one does.

        `crashed` says that the job had an exception or a fault of its own. That is put down to a
        signal only if the job did not go on training in between.
        """
        if self.signal in DELIBERATE:
            return self.signal
        for number, at in reversed(_recent(self.received, self.at)):
            if not (crashed and _went_on(at, progressed_at, self.at)):
                return number
        return None


def is_asked_to_end(received: Sequence[Received], progressed_at: float | None, now: float) -> bool:
    """Return whether a job that still runs may be on its way out at somebody's request."""
    return any(
        not (number in _NOTICES and _went_on(at, progressed_at, now))
        for number, at in _recent(received, now)
    )


def _recent(received: Sequence[Received], now: float) -> list[Received]:
    return [(n, at) for n, at in received if n in DELIBERATE and now - at < _LONGEST_SHUTDOWN]


def _went_on(signalled_at: float, progressed_at: float | None, now: float) -> bool:
    if progressed_at is None:
        return now - signalled_at > _TIME_TO_REACT
    return progressed_at > signalled_at
