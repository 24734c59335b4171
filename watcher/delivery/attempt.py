"""Attempts: a time limit for work that cannot be interrupted, and the waits between them."""

import random
import threading
from collections.abc import Callable, Iterator

from watcher.delivery.failure import DeliveryError, from_exception

LIMIT = 60.0  # socket timeouts come far sooner, but miss a slow trickle and a stuck name look-up
FIRST_DELAY = 1.0
LONGEST_DELAY = 60.0


def attempt(work: Callable[[], object]) -> DeliveryError | None:
    """Run `work`, and return what went wrong. Past the limit it is left to end by itself."""
    errors: list[DeliveryError] = []

    def guarded() -> None:
        try:
            work()
        except Exception as error:
            errors.append(from_exception(error))

    thread = threading.Thread(target=guarded, name="delivery attempt", daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return DeliveryError("this user may start no more threads")
    thread.join(LIMIT)
    if thread.is_alive():
        return DeliveryError(f"no answer in {LIMIT:g} s")
    return errors[0] if errors else None


def backoff() -> Iterator[float]:
    delay = FIRST_DELAY
    while True:
        yield delay * random.uniform(0.75, 1.25)
        delay = min(2 * delay, LONGEST_DELAY)
