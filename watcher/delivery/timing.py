"""How long delivery waits: for an answer, after a failure, and while it gathers a storm."""

import random

from msgspec import Struct

from watcher.delivery.failure import DeliveryError

_LASTING_GROWTH = 4  # a refusal that needs a person is tried less and less often,
_LASTING_FACTOR = 15  # up to this many times the longest delay


class Timing(Struct, frozen=True, kw_only=True):
    """All are in seconds."""

    attempt_limit: float = 60.0  # socket timeouts miss a slow trickle and a stuck look-up
    first_delay: float = 1.0
    longest_delay: float = 60.0
    # Between a storm's later notifications. Ten in all then last for over an hour.
    storm_windows: tuple[float, ...] = (5.0, 20.0, 80.0, 320.0, 1280.0, 1800.0)
    storm_lull: float = 20.0  # without a new message, after which those held go early
    alertmanager_period: float = 120.0  # between repeats of what is firing


USUAL = Timing()


class Backoff:
    """The waits after failures in a row."""

    def __init__(self, timing: Timing = USUAL) -> None:
        self._timing = timing
        self._delay = 0.0

    def after(self, error: DeliveryError) -> float:
        first, longest = self._timing.first_delay, self._timing.longest_delay
        if error.lasting and not error.content:
            least = longest if error.revoked else first
            growth, most = _LASTING_GROWTH, _LASTING_FACTOR * longest
        else:
            least, growth, most = first, 2, longest
        self._delay = min(max(growth * self._delay, least), most)
        return max(self._delay * random.uniform(0.75, 1.25), error.retry_after)
