"""Answers "when to look again" for every run and folder under one watched path.

A look that has a cause waits in one queue, by the time at which it is due. Routine looks have no
cause, so they are shared out among the scans, and slow storage is never asked more than it answers.
"""

import heapq
import math
import threading
from collections.abc import Collection, Iterator
from enum import IntEnum, auto

from watcher.model.clock import Clock

ROUND_SCANS = 30  # in which every run gets a glance, and every live one an inspection
READS_PER_SECOND = 35.0  # of runs whose logs grow; about a tenth of a core
LONGEST_WAIT = 10.0  # of such a run, since it was last read
_ROUND_SECONDS = 600.0  # at most, where scans are far apart
_ROUNDS_TO_INSPECT_ALL = 6
_FEW_RUNS = 8  # get a glance at every scan
_QUIET_SCANS = 3  # after a change, until the run is inspected for its last signs of life
_GLANCE_GRID, _PEEK_GRID = 0.25, 0.5  # seconds; looks that share a wake-up cost less
_FAR, _FAR_GRID = 8.0, 1.0  # and so do those that are far off
_MANY_WAITING = 500  # more runs than these are peeked at half as often
_FIRST_RETRY, _LAST_RETRY = 0.05, 60.0
_LONGEST_REST = 60.0  # after a slow scan; a longer silence would pass for a hung mount
_SEARCH_SPACING = 3  # searching for new runs between scans takes at most a quarter of the time


class Look(IntEnum):
    """What is due for a path."""

    READ = auto()  # a run, even if its files are the same
    INSPECT = auto()  # all the files of a run, after an event
    PEEK = auto()  # search the logs that await a glance for the worst news
    GLANCE = auto()  # at a run whose log has grown
    WEIGHTS = auto()  # list the checkpoints of a run that a callback may still rewrite
    SEARCH = auto()  # the watched path, for runs that have come or gone
    SCAN = auto()  # the watched path
    # These wake nobody. They wait for a search, a scan, a scan and a free reader, in that order.
    CHANGED_PLACE = auto()
    SHRUNK_PLACE = auto()
    BACKLOG = auto()  # inspect one of too many runs to do at once
    LONG_READ = auto()


RUN_LOOKS = (Look.READ, Look.INSPECT, Look.PEEK, Look.GLANCE, Look.WEIGHTS)  # by urgency
_WAKING = (*RUN_LOOKS, Look.SEARCH, Look.SCAN)


class Budget:
    """Spaces out the reads of growing logs, for all scanners together.

    A read costs about the same for one new row as for ten, so a large fleet's runs take turns.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._next = -math.inf

    def reserve(self, now: float) -> float:
        """Return the time of the next free read. A second's worth may come at once."""
        with self._lock:
            self._next = min(max(self._next, now - 1) + 1 / READS_PER_SECOND, now + LONGEST_WAIT)
            return self._next


class Schedule:
    """The due-time queue of one scanner, for use in its thread. Times are monotonic."""

    def __init__(self, interval: float, budget: Budget, clock: Clock) -> None:
        self._interval, self._budget, self._clock = interval, budget, clock
        self._due: dict[Look, dict[str, float]] = {look: {} for look in Look}
        # An entry of a heap counts only while `_due` has the same time.
        self._heaps: dict[Look, list[tuple[float, str]]] = {look: [] for look in Look}
        self._round = max(1, int(min(ROUND_SCANS, _ROUND_SECONDS / interval)))
        self._scan = 0
        self._no_search_before = 0.0
        self._changed_in: dict[str, int] = {}  # the scan, for runs that changed within a round
        self._read_at: dict[str, float] = {}
        self._hurried_at: dict[str, float] = {}
        self._failing_since: dict[str, float] = {}

    # The queue.

    def add(self, look: Look, path: str, at: float = 0.0) -> None:
        """Make a look due at this time, or at once. One that is due sooner stays so."""
        if at < self._due[look].get(path, math.inf):
            self._due[look][path] = at
            heapq.heappush(self._heaps[look], (at, path))

    def add_in(self, look: Look, path: str, seconds: float) -> None:
        at = self._clock.monotonic() + seconds
        self.add(look, path, math.ceil(at / _FAR_GRID) * _FAR_GRID if seconds > _FAR else at)

    def cancel(self, path: str, *looks: Look) -> None:
        for look in looks:
            self._due[look].pop(path, None)

    def waiting(self, look: Look) -> Collection[str]:
        return self._due[look]

    def take(self, look: Look, most: float = math.inf) -> list[str]:
        """Remove and return the paths for which this look is due, the most overdue first."""
        now = self._clock.monotonic()
        paths: list[str] = []
        while len(paths) < most and self._first_at(look) <= now:
            paths.append(path := heapq.heappop(self._heaps[look])[1])
            del self._due[look][path]
        return paths

    def next_at(self) -> float:
        """Return when the scanner must wake, which is infinite if nothing waits."""
        return min(map(self._first_at, _WAKING))

    def forget(self, run: str) -> None:
        self.cancel(run, *RUN_LOOKS, Look.BACKLOG, Look.LONG_READ)
        for table in (self._changed_in, self._read_at, self._hurried_at, self._failing_since):
            table.pop(run, None)

    def _first_at(self, look: Look) -> float:
        heap, due = self._heaps[look], self._due[look]
        while heap and due.get(heap[0][1]) != heap[0][0]:
            heapq.heappop(heap)
        return heap[0][0] if heap else math.inf

    # Causes, and the looks that they make due.

    def log_grew(self, run: str) -> None:
        """Have the run read as soon as the budget allows, and its logs searched until then."""
        if run in self._due[Look.GLANCE]:
            return
        now = self._clock.monotonic()
        at = min(self._budget.reserve(now), self._read_at.get(run, -math.inf) + LONGEST_WAIT)
        if at > now:
            self.add(Look.GLANCE, run, at - at % _GLANCE_GRID)
            self.add(Look.PEEK, run, self._next_peek(now))
        else:
            self.add(Look.GLANCE, run)

    def peeked(self, run: str, *, is_urgent: bool) -> None:
        """Let the worst news skip the queue, though not a run that logs NaN in every row."""
        now = self._clock.monotonic()
        if not is_urgent:
            self.add(Look.PEEK, run, self._next_peek(now))
        elif now - self._hurried_at.get(run, -math.inf) >= LONGEST_WAIT:
            self._hurried_at[run] = now
            self.add(Look.GLANCE, run)

    def _next_peek(self, now: float) -> float:
        spacing = _PEEK_GRID * (2 if len(self._due[Look.GLANCE]) > _MANY_WAITING else 1)
        return (now // spacing + 1) * spacing

    def was_read(self, run: str, *, failed: bool, is_same: bool) -> None:
        """Have a read that failed tried again, ever more rarely while the files stay the same.

        The cause is likely a write in progress, whose end may make no event.
        """
        now = self._read_at[run] = self._clock.monotonic()
        self.cancel(run, Look.READ, Look.WEIGHTS, Look.LONG_READ)
        since = self._failing_since.pop(run, now)
        if failed:
            since = self._failing_since[run] = since if is_same else now
            self.add(Look.READ, run, now + min(max(now - since, _FIRST_RETRY), _LAST_RETRY))

    def changed(self, run: str) -> None:
        """Count the run as live for a round, whatever state it is in."""
        self._changed_in[run] = self._scan

    def has_changed_lately(self, run: str) -> bool:
        return run in self._changed_in

    def places_changed(self, watched: str) -> None:
        """Have the watched path searched for runs, as soon as the last search's cost allows."""
        self.add(Look.SEARCH, watched, self._no_search_before)

    def searched(self, began: float) -> None:
        now = self._clock.monotonic()
        self._no_search_before = now + min(_SEARCH_SPACING * (now - began), self._interval)

    # Routine.

    def scanned(self, watched: str, began: float, cost: float) -> None:
        """Make the next scan due. It follows at once while there is a backlog of runs."""
        spacing = max(self._interval, cost + min(cost, _LONGEST_REST))
        pause = 0.0 if self.waiting(Look.BACKLOG) else spacing
        self.add(Look.SCAN, watched, began + pause)

    def begin_scan(self) -> None:
        self._scan += 1
        since = self._scan - self._round
        self._changed_in = {run: scan for run, scan in self._changed_in.items() if scan >= since}

    def routine(
        self, runs: frozenset[str], in_progress: Collection[str]
    ) -> Iterator[tuple[str, bool]]:
        """Yield the runs that this scan looks at, each with whether to inspect it.

        Live runs come first, and get at least a glance. The others take turns.
        """
        live = dict.fromkeys([*in_progress, *self._changed_in])
        resting = runs.difference(live)
        quiet_since = self._scan - _QUIET_SCANS
        inspect = {run for run, scan in self._changed_in.items() if scan == quiet_since}
        inspect.update(self.share(live, few=1))
        inspect.update(self.share(resting, few=1, rounds=_ROUNDS_TO_INSPECT_ALL))
        for run in dict.fromkeys([*live, *inspect, *self.share(resting, few=_FEW_RUNS)]):
            yield run, run in inspect

    def share(self, paths: Collection[str], few: int, rounds: int = 1) -> list[str]:
        """Return the paths whose turn it is in this scan: about a few, or more if there are many.

        Each path has a turn in so many rounds, however the others come and go, since the period
        of the turns always divides that.
        """
        longest = self._round * rounds
        period = max(1, min(longest, math.ceil(len(paths) / few)))
        while longest % period:
            period -= 1
        turn = self._scan % period
        return [path for path in paths if hash(path) % period == turn]
