"""Clocks that a test can move."""

import time


class MovableClock:
    """Runs like the real clock, and can be moved."""

    def __init__(self):
        self._passed = self._jumped = 0.0

    def time(self):
        return time.time() + self._passed + self._jumped

    def monotonic(self):
        return time.monotonic() + self._passed

    def advance(self, seconds):
        self._passed += seconds

    def jump(self, seconds):
        """Move the wall clock alone, as an administrator or a suspend does."""
        self._jumped += seconds


class StillClock:
    """Stands still until the test changes `now`."""

    def __init__(self):
        self.now = 1000.0
        self._began = time.time() - self.now

    def time(self):
        return self._began + self.now

    def monotonic(self):
        return self.now
