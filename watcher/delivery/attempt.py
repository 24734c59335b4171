"""Attempts: a time limit for work that cannot be interrupted, and the waits between them."""

import random
import threading
from collections.abc import Callable

from watcher.delivery.failure import DeliveryError, from_exception
from watcher.delivery.wire import Connections, tracking

LIMIT = 60.0  # socket timeouts come far sooner, but miss a slow trickle and a stuck name look-up
FIRST_DELAY = 1.0
LONGEST_DELAY = 60.0
_LASTING_GROWTH = 4  # a refusal that needs a person is tried less and less often,
_LASTING_FACTOR = 15  # up to this many times the longest delay
_UNWINDING = 1.0


def attempt(work: Callable[[], object], limit: float | None = None) -> DeliveryError | None:
    """Run `work`, and return what went wrong. At the limit its connections are cut."""
    errors: list[DeliveryError] = []
    connections, limit = Connections(), limit or LIMIT

    def guarded() -> None:
        try:
            with tracking(connections):
                work()
        except Exception as error:
            errors.append(from_exception(error))

    thread = threading.Thread(target=guarded, name="delivery attempt", daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return DeliveryError("this user may start no more threads")
    thread.join(limit)
    if thread.is_alive():
        connections.cut()
        thread.join(_UNWINDING)
        return DeliveryError(f"no answer in {limit:g} s")
    return errors[0] if errors else None


class Backoff:
    """The waits after failures in a row."""

    def __init__(self) -> None:
        self._delay = 0.0

    def after(self, error: DeliveryError) -> float:
        if error.lasting and not error.content:
            least = LONGEST_DELAY if error.revoked else FIRST_DELAY
            growth, most = _LASTING_GROWTH, _LASTING_FACTOR * LONGEST_DELAY
        else:
            least, growth, most = FIRST_DELAY, 2, LONGEST_DELAY
        self._delay = min(max(growth * self._delay, least), most)
        return max(self._delay * random.uniform(0.75, 1.25), error.retry_after)
