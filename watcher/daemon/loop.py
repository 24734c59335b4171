"""The one loop, which the daemon and `watcher run` both turn."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from queue import Empty
from typing import Self

import structlog

from watcher.daemon.outputs import Outputs
from watcher.daemon.reports import Inbox, Request
from watcher.daemon.supervisor import Supervisor
from watcher.engine.run import Run
from watcher.model.clock import Clock
from watcher.model.message import Message
from watcher.settings import Settings, Watch
from watcher.store.store import Store

TICK = 1.0  # seconds between the checks that go by the clock
_BATCH_SECONDS = 0.2  # reports that are already waiting share one commit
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
    ) -> None:
        """Open the state and begin to watch. Raises StateError or ListenError if it cannot.

        `show` is given every message, once.
        """
        self.clock = clock
        self._inbox = Inbox()
        self._offset, self._awake_at = clock.time() - clock.monotonic(), clock.monotonic()
        self._tick_at = 0.0
        with ExitStack() as stack:
            self.store = stack.enter_context(Store(settings.state_dir))
            self.supervisor = Supervisor(self.store, settings, self._inbox, clock, show)
            self.dispatcher = self.supervisor.dispatcher
            self._outputs = Outputs(self.store, self.dispatcher.firing)
            stack.callback(self._outputs.stop)
            stack.callback(self.commit)
            stack.callback(self.supervisor.stop)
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
            self.supervisor.tick(self.now(), at_once=has_looked)
        self.commit()

    def wake(self) -> None:
        """End the wait of `turn`. This is safe from any thread, and from a signal handler."""
        self._inbox.put(Request.WAKE)

    def apply(self, settings: Settings) -> None:
        """Go on with these settings. Raises ListenError, and then changes nothing."""
        self._outputs.apply(settings)
        self.supervisor.start(settings, self.now())
        self.supervisor.tick(self.now())
        self.commit()

    def add_watch(self, watch: Watch) -> None:
        """Watch one more path. One that is watched already stays as it is."""
        self.supervisor.add_watch(watch, self.now())

    def look_now(self) -> None:
        """Have every run inspected at once. Turn until `is_looking` is false."""
        self.supervisor.look_now()

    @property
    def is_looking(self) -> bool:
        """Whether something that was on disk at the last `look_now` may not be judged yet."""
        return self.supervisor.is_looking

    def run_at(self, path: str) -> Run | None:
        """Return the run in this real folder, as last judged. Its history may not be loaded."""
        return self.supervisor.run_at(path)

    def flush(self) -> None:
        """Send what a storm holds back, and hold nothing from now on."""
        self._outputs.senders.flush()

    def commit(self) -> None:
        """Store what has changed, and start on the messages and actions that follow from it."""
        if self.supervisor.commit():
            self._outputs.senders.wake()

    def now(self) -> float:
        """Read the wall clock, and allow for its jumps. A suspend looks like a jump forward."""
        monotonic, now = self.clock.monotonic(), self.clock.time()
        jump, self._offset = now - monotonic - self._offset, now - monotonic
        if abs(jump) > _CLOCK_JUMP:
            log.warning("the clock jumped, or the machine slept", seconds=round(jump))
            self.supervisor.shift(jump)
        if monotonic - self._awake_at > TICK + _CLOCK_JUMP:
            self.supervisor.discount_pause()
        self._awake_at = monotonic
        return now

    def _take_reports(self, wait: float) -> None:
        with suppress(Empty):
            report = self._inbox.get(timeout=max(0.0, wait))
            deadline = self.clock.monotonic() + _BATCH_SECONDS
            while not isinstance(report, Request):
                self.supervisor.take(report, self.now())
                if self.clock.monotonic() > deadline:
                    return
                report = self._inbox.get_nowait()
