"""The one loop, which the daemon and `watcher run` both turn."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from queue import Empty
from typing import Self

import structlog

from watcher.daemon.coordinator import Coordinator
from watcher.daemon.outputs import Outputs
from watcher.daemon.reports import Inbox, RunChanged, ScanReport
from watcher.delivery.timing import USUAL, Timing
from watcher.engine.run import Run
from watcher.model.action import Keep, Release
from watcher.model.clock import Clock
from watcher.model.message import Message
from watcher.settings import Settings, Watch
from watcher.store.store import Store

TICK = 1.0  # seconds between the checks that go by the clock
_BATCH_SECONDS = 0.2  # reports that are already waiting share one commit
_GATHERING_SECONDS, _FEW_RUNS = 0.05, 20  # and in a fleet, so do those that follow closely
_CLOCK_JUMP = 2.0

log = structlog.get_logger()


class Loop:
    """Takes what the scanners have read, judges it, and commits the messages and actions.

    It has no thread of its own: its owner calls `turn` again and again, and everything but `wake`
    from that same thread. File reads, sending and actions run in other threads, so a mount or a
    destination that hangs never holds up a turn.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        clock: Clock = time,
        show: Callable[[Message], None] | None = None,
        timing: Timing = USUAL,
    ) -> None:
        """Open the state and begin to watch. Raises StateError or ListenError if it cannot.

        `show` is given every message, once. `timing` holds the waits of delivery.
        """
        self.clock = clock
        self._inbox = Inbox()
        self._offset, self._awake_at = clock.time() - clock.monotonic(), clock.monotonic()
        self._tick_at = 0.0
        with ExitStack() as stack:
            self.store = stack.enter_context(Store(settings.state_dir))
            self._coordinator = Coordinator(self.store, settings, self._inbox, clock, show)
            self.dispatcher = self._coordinator.dispatcher
            self.runs = self._coordinator.runs
            self._outputs = Outputs(self.store, self.dispatcher.firing, timing)
            stack.callback(self._outputs.stop)
            stack.callback(self.commit)
            stack.callback(self._coordinator.stop)
            self.apply(settings)
            self._closing = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the threads and store the state. Messages that are not yet sent stay queued."""
        self._closing.close()

    def turn(self, wait: float = TICK) -> None:
        """Wait at most so many seconds for news, then judge and commit all that has come."""
        was_looking = self.is_looking
        self._take_reports(min(wait, self._tick_at - self.clock.monotonic()))
        has_looked = was_looking and not self.is_looking
        if has_looked or self.clock.monotonic() >= self._tick_at:
            self._tick_at = self.clock.monotonic() + TICK
            self._coordinator.tick(self.now(), at_once=has_looked)
        self.commit()

    def wake(self) -> None:
        """End the wait of `turn`. This is safe from any thread, and from a signal handler."""
        self._inbox.put(None)

    def apply(self, settings: Settings) -> None:
        """Go on with these settings. Raises ListenError, and then changes nothing."""
        self._outputs.apply(settings)
        self._coordinator.start(settings, self.now())
        self._coordinator.tick(self.now())
        self.commit()

    def add_watch(self, watch: Watch) -> None:
        """Watch one more path. One that is watched already stays as it is."""
        self._coordinator.add_watch(watch, self.now())

    def look_now(self) -> None:
        """Have every run inspected at once. Turn until `is_looking` is false."""
        self._coordinator.look_now()

    @property
    def is_looking(self) -> bool:
        """Whether something that was on disk at the last `look_now` may not be judged yet."""
        return self._coordinator.is_looking

    @property
    def is_keeping(self) -> bool:
        """Whether a checkpoint is yet to be kept or released."""
        queued = [action for _, action, _ in self.store.actions(0)]
        actions = [*queued, *self.dispatcher.changes.actions]
        return any(isinstance(each, Keep | Release) for each in actions)

    def run_at(self, path: str) -> Run | None:
        """Return the run in this real folder, as last judged. Its history may not be loaded."""
        return record.run if (record := self.runs.watched(path)) else None

    def shift(self, seconds: float) -> None:
        """Leave so many seconds out of every timer, because the jobs were held up too."""
        self._coordinator.shift(seconds)

    def summary(self) -> str:
        """Return one line on the runs and the problems, as of the last tick."""
        return self._coordinator.summary()

    def flush(self) -> None:
        """Send what a storm holds back, and hold nothing from now on."""
        self._outputs.senders.flush()

    def commit(self) -> None:
        """Store what has changed, and start on the messages and actions that follow from it."""
        if self._coordinator.commit():
            self._outputs.senders.wake()

    def now(self) -> float:
        """Read the wall clock, and allow for its jumps. A suspend looks like a jump forward."""
        monotonic, now = self.clock.monotonic(), self.clock.time()
        jump, self._offset = now - monotonic - self._offset, now - monotonic
        if abs(jump) > _CLOCK_JUMP:
            log.warning("the clock jumped, or the machine slept", seconds=round(jump))
            self._coordinator.shift(jump)
        if monotonic - self._awake_at > TICK + _CLOCK_JUMP:
            self._coordinator.discount_pause()
        self._awake_at = monotonic
        return now

    def _take_reports(self, wait: float) -> None:
        with suppress(Empty):
            report = self._inbox.get(timeout=max(0.0, wait))
            deadline = self.clock.monotonic() + _BATCH_SECONDS
            while report is not None:
                self._coordinator.take(report, self.now())
                if self.clock.monotonic() > deadline:
                    return
                if self._inbox.empty() and self._can_wait_for_more(report):
                    time.sleep(_GATHERING_SECONDS)  # cheaper than waking for each report
                report = self._inbox.get_nowait()

    def _can_wait_for_more(self, report: object) -> bool:
        """Return whether this is one read of many, and nobody waits for the next commit."""
        changes = self.dispatcher.changes
        is_read = isinstance(report, ScanReport) and isinstance(report.report, RunChanged)
        is_awaited = changes.messages or changes.actions or self.is_looking
        return is_read and len(self.runs.records) > _FEW_RUNS and not is_awaited
