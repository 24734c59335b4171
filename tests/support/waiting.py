"""Waiting on a condition instead of on the clock."""

import time


def wait_for(condition, timeout=60, pause=0.01):
    """Return the first truthy result of `condition()`, or fail the test."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"still false after {timeout} s: {condition}")
        time.sleep(pause)
    return result
