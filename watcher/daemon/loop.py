"""The main loop: the clock, signals, reload, and telling systemd."""

import gc
import signal
import time
from collections.abc import Callable, Sequence
from queue import Empty
from typing import Protocol

import structlog
from msgspec import structs

from watcher import __version__
from watcher.config.errors import ConfigError
from watcher.daemon import systemd
from watcher.daemon.outputs import ListenError, Outputs
from watcher.daemon.reports import Inbox, Request
from watcher.daemon.supervisor import Supervisor
from watcher.model.message import Message
from watcher.model.text import printable
from watcher.settings import Settings
from watcher.store.store import Store

_TICK = 1.0
_BATCH_SECONDS = 0.2  # reports that are already waiting share one commit
_CLOCK_JUMP = 2.0
_LONGEST_STATUS = 500
_ALLOCATIONS_PER_COLLECTION = 20_000  # unpacking one history makes thousands of short-lived tuples

log = structlog.get_logger()


class Companion(Protocol):
    """What `watcher run` adds to the daemon. Both are called in the main loop."""

    def screen(self, recipients: Sequence[str], message: Message) -> Sequence[str]:
        """Those who are to get this message now."""

    def take_turn(self, supervisor: Supervisor, store: Store, now: float) -> None:
        """Called before each commit, and after each `wake`."""


class Daemon:
    def __init__(
        self, load: Callable[[], Settings], show: Callable[[Message], None] | None = None
    ) -> None:
        """`load` is called again at each reload. `show` is given every message, once."""
        self._load = load
        self._show = show
        self._inbox = Inbox()
        self._reload_waits = False
        self._refusal = ""  # of the last reload
        self._status = ""
        self._before_commit: Callable[[], None] = lambda: None

    def stop(self) -> None:
        """Safe from any thread."""
        self._inbox.put(Request.STOP)

    def reload(self) -> None:
        """Requests that come before it has begun are one."""
        if not self._reload_waits:
            self._reload_waits = True
            self._inbox.put(Request.RELOAD)

    def flush(self) -> None:
        """Send what a storm holds back. Only from the daemon's own thread."""
        self._outputs.senders.flush()

    def wake(self) -> None:
        self._inbox.put(Request.WAKE)

    def run(self, *, reload_on_hangup: bool = True) -> None:
        """Until stopped. Raises ConfigError, StateError or ListenError if it cannot start."""
        signal.signal(signal.SIGTERM, lambda *_: self.stop())
        signal.signal(signal.SIGINT, lambda *_: self.stop())
        if reload_on_hangup:
            signal.signal(signal.SIGHUP, lambda *_: self.reload())
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        self.serve()

    def serve(self, companion: Companion | None = None) -> None:
        """`run` without the signals, so in any thread."""
        settings = self._load()
        self._state_dir = settings.state_dir
        with Store(settings.state_dir) as store:
            self._supervisor = Supervisor(store, settings, self._inbox, self._show)
            self._outputs = Outputs(store, self._supervisor.dispatcher.firing)
            if companion:
                self._supervisor.dispatcher.screen = companion.screen
                self._before_commit = lambda: companion.take_turn(
                    self._supervisor, store, time.time()
                )
            try:
                self._apply(settings, "started")
                self._loop()
            finally:
                systemd.notify("STOPPING=1")
                self._supervisor.stop()
                self._commit()
                self._outputs.stop()
        log.info("stopped")

    def _apply(self, settings: Settings, event: str) -> None:
        self._outputs.apply(settings)
        self._supervisor.start(settings, time.time())
        self._supervisor.tick(time.time())
        self._commit()
        systemd.notify("READY=1")
        log.info(
            event,
            version=__version__,
            watch=[watch.path for watch in settings.watch],
            destinations=[each.name for each in settings.destinations],
        )

    def _loop(self) -> None:
        period = min(_TICK, systemd.watchdog_period() or _TICK)
        self._offset, self._awake_at = time.time() - time.monotonic(), time.monotonic()
        tick_at = 0.0
        while True:
            request = self._take_reports(until=tick_at)
            if time.monotonic() >= tick_at:
                tick_at = time.monotonic() + period
                self._supervisor.tick(self._now())
                systemd.notify("WATCHDOG=1")
                self._show_status()
            self._commit()
            if request is Request.STOP:
                return
            if request is Request.RELOAD:
                self._reload()

    def _take_reports(self, until: float) -> Request | None:
        try:
            report = self._inbox.get(timeout=max(0.0, until - time.monotonic()))
            deadline = time.monotonic() + _BATCH_SECONDS
            while not isinstance(report, Request):
                self._supervisor.take(report, self._now())
                if time.monotonic() > deadline:
                    return None
                report = self._inbox.get_nowait()
        except Empty:
            return None
        return report

    def _now(self) -> float:
        """The wall clock, once its jumps are allowed for. A suspend looks like a jump forward."""
        monotonic, now = time.monotonic(), time.time()
        jump, self._offset = now - monotonic - self._offset, now - monotonic
        if abs(jump) > _CLOCK_JUMP:
            log.warning("the clock jumped, or the machine slept", seconds=round(jump))
            self._supervisor.shift(jump)
        if monotonic - self._awake_at > _TICK + _CLOCK_JUMP:
            self._supervisor.discount_pause()
        self._awake_at = monotonic
        return now

    def _commit(self) -> None:
        self._before_commit()
        if self._supervisor.commit():
            self._outputs.senders.wake()

    def _show_status(self) -> None:
        status = printable(self._refusal + self._supervisor.summary()).strip()[:_LONGEST_STATUS]
        if status != self._status:
            self._status = status
            systemd.notify(f"STATUS={status}")

    def _reload(self) -> None:
        self._reload_waits, self._refusal = False, ""
        try:
            settings = self._load()
            if settings.state_dir != self._state_dir:
                log.warning("a new state_dir takes effect only at a restart")
                settings = structs.replace(settings, state_dir=self._state_dir)
            self._apply(settings, "reloaded")
        except (ConfigError, ListenError) as error:
            log.error("reload failed; keeping the old config", problems=str(error).split("\n"))
            self._refusal = (
                f"Reload refused, so the old config holds: {str(error).splitlines()[0]} "
            )
