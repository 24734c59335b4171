"""The daemon as a process: it turns the loop, obeys signals, reloads, and reports to systemd."""

import signal
from collections.abc import Callable

import structlog
from msgspec import structs

from watcher import __version__
from watcher.config.errors import ConfigError
from watcher.daemon import systemd
from watcher.daemon.loop import TICK, Loop
from watcher.daemon.outputs import ListenError
from watcher.model.message import Message
from watcher.model.text import printable
from watcher.settings import Settings

_LONGEST_STATUS = 500

log = structlog.get_logger()


class Daemon:
    def __init__(
        self, load: Callable[[], Settings], show: Callable[[Message], None] | None = None
    ) -> None:
        """`load` is called again at each reload. `show` is given every message, once."""
        self._load = load
        self._show = show
        self._loop: Loop | None = None
        self._stopping = self._reload_waits = False
        self._refusal = ""  # of the last reload
        self._status = ""

    def stop(self) -> None:
        self._stopping = True
        self._wake()

    def reload(self) -> None:
        """Ask for a reload. Requests that come before it has begun are one."""
        self._reload_waits = True
        self._wake()

    def run(self, *, reload_on_hangup: bool = True) -> None:
        """Run until stopped. Raises ConfigError, StateError or ListenError if it cannot start."""
        signal.signal(signal.SIGTERM, lambda *_: self.stop())
        signal.signal(signal.SIGINT, lambda *_: self.stop())
        if reload_on_hangup:
            signal.signal(signal.SIGHUP, lambda *_: self.reload())
        settings = self._load()
        with Loop(settings, show=self._show) as self._loop:
            try:
                _announce("started", settings)
                self._serve(self._loop)
            finally:
                systemd.notify("STOPPING=1")
        log.info("stopped")

    def _wake(self) -> None:
        if self._loop:
            self._loop.wake()

    def _serve(self, loop: Loop) -> None:
        period, told_at = min(TICK, systemd.watchdog_period() or TICK), -TICK
        while not self._stopping:
            loop.turn(told_at + period - loop.clock.monotonic())
            if loop.clock.monotonic() >= told_at + period:
                told_at = loop.clock.monotonic()
                systemd.notify("WATCHDOG=1")
                self._show_status(loop)
            if self._reload_waits:
                self._reload(loop)

    def _show_status(self, loop: Loop) -> None:
        status = printable(self._refusal + loop.summary()).strip()[:_LONGEST_STATUS]
        if status != self._status:
            self._status = status
            systemd.notify(f"STATUS={status}")

    def _reload(self, loop: Loop) -> None:
        self._reload_waits, self._refusal = False, ""
        state_dir = loop.dispatcher.settings.state_dir
        try:
            settings = self._load()
            if settings.state_dir != state_dir:
                log.warning("a new state_dir takes effect only at a restart")
                settings = structs.replace(settings, state_dir=state_dir)
            loop.apply(settings)
            _announce("reloaded", settings)
        except (ConfigError, ListenError) as error:
            problems = error.lines if isinstance(error, ConfigError) else [str(error)]
            log.error("reload failed; keeping the old config", problems=problems)
            self._refusal = f"Reload refused, so the old config holds: {problems[0]} "


def _announce(event: str, settings: Settings) -> None:
    systemd.notify("READY=1")
    log.info(
        event,
        version=__version__,
        watch=[watch.path for watch in settings.watch],
        destinations=[each.name for each in settings.destinations],
    )
