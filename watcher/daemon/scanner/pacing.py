"""How soon a run whose log has grown is read again.

Reading and judging a run costs about the same for one new row as for ten. So when more runs log
than the budget covers, they take turns. A run that waits is still searched for the worst news.
"""

import os
import re
import threading
import time
from collections.abc import Sequence

from watcher.files.run_files import File

READS_PER_SECOND = 35.0  # about a tenth of a core
LONGEST_WAIT = 10.0  # since the run was last read
_SEARCH_EVERY = 0.5
_LONGEST_SEARCH = 1 << 16  # bytes; more than this is worth a read of its own
_OVERLAP = 32  # the end of a search may have cut a word
_SHORTEST_SLEEP = 0.25  # a few reads for each wake-up cost less than one
# Each begins with plain letters, which makes it several times faster than one pattern of all.
_URGENT_TEXT = (
    rb"NaN",
    rb"Infinity",
    rb"nan\b",
    rb"inf\b",
    rb'loss": ?(?:0(?:\.0+)?[,}]|null)',
    rb'"event": ?"(?!log")\w+"',
)
_URGENT_EVENT = (rb"\x15\x00\x00[\x80\xc0][\x7f\xff]",)  # TensorBoard's NaN and infinities
_TEXT, _EVENTS = ([re.compile(each) for each in kind] for kind in (_URGENT_TEXT, _URGENT_EVENT))


class Budget:
    """The reads that all scanners together may make of runs that were only just read."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._left, self._at = READS_PER_SECOND, time.monotonic()

    def available(self, now: float) -> int:
        with self._lock:
            earned = max(0.0, now - self._at) * READS_PER_SECOND
            self._left, self._at = min(READS_PER_SECOND, self._left + earned), max(now, self._at)
            return max(0, int(self._left))

    def spend(self, now: float) -> None:
        """A sweep reads without asking, so the budget can be overdrawn."""
        self.available(now)
        with self._lock:
            self._left = max(self._left - 1, -READS_PER_SECOND * LONGEST_WAIT)


class Pacer:
    """For one scanner's thread. Times are monotonic."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._read_at: dict[str, float] = {}
        self._waiting: dict[str, dict[str, int]] = {}  # by run, then log: the bytes searched
        self._early_at: dict[str, float] = {}  # a run that logs NaN in every row must still wait
        self._asked_at = self._searched_at = 0.0
        self._has_news = False

    def changed(self, run: str, logs: Sequence[File]) -> None:
        """`logs` are as they were last read."""
        if run not in self._waiting:
            self._waiting[run] = {log.path: log.stamp[1] for log in logs}
            self._has_news = True

    def due(self, now: float | None = None) -> list[str]:
        now = time.monotonic() if now is None else now
        self._asked_at, self._has_news = now, False
        queue = sorted(self._waiting, key=lambda run: self._read_at.get(run, -LONGEST_WAIT))
        count = sum(not self._is_recent(run, now) for run in queue) + self._budget.available(now)
        due = queue[:count]
        if queue[count:] and now - self._searched_at >= _SEARCH_EVERY:
            self._searched_at = now
            for run in queue[count:]:
                if now - self._early_at.get(run, -LONGEST_WAIT) >= LONGEST_WAIT and self._search(
                    run
                ):
                    self._early_at[run] = now
                    due.append(run)
        return due

    def next_at(self) -> float | None:
        """When to ask `due` again."""
        if not self._waiting:
            return None
        return self._asked_at + (0.0 if self._has_news else _SHORTEST_SLEEP)

    def read(self, run: str, now: float | None = None) -> None:
        """The run was read, for whatever cause."""
        now = time.monotonic() if now is None else now
        if self._waiting.pop(run, None) is not None or self._is_recent(run, now):
            self._budget.spend(now)
        self._read_at[run] = now

    def forget(self, run: str) -> None:
        self._read_at.pop(run, None)
        self._waiting.pop(run, None)
        self._early_at.pop(run, None)

    def _is_recent(self, run: str, now: float) -> bool:
        return run in self._read_at and now - self._read_at[run] < LONGEST_WAIT

    def _search(self, run: str) -> bool:
        searched = self._waiting[run]
        for path, offset in searched.items():
            start = max(0, offset - _OVERLAP)
            try:
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
                try:
                    new = os.pread(descriptor, _LONGEST_SEARCH, start)
                finally:
                    os.close(descriptor)
            except OSError:
                return True
            searched[path] = start + len(new)
            if searched[path] < offset or len(new) == _LONGEST_SEARCH:
                return True
            patterns = _EVENTS if "tfevents" in path else _TEXT
            if searched[path] > offset and any(each.search(new) for each in patterns):
                return True
        return False
