"""The threads that face outwards: delivery, the heartbeat and the web page."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from watcher.delivery.heartbeat import Pinger
from watcher.delivery.senders import Senders
from watcher.delivery.timing import Timing
from watcher.model.message import Message
from watcher.settings import Settings
from watcher.store.fleet import StoredFleet
from watcher.store.store import Store

if TYPE_CHECKING:
    from watcher.web.server import StatusServer

_LAST_MESSAGES = 3.0  # seconds that a stop waits for messages in flight


class ListenError(Exception):
    """The status page's address cannot be had."""


class Outputs:
    def __init__(
        self, store: Store, firing: Callable[[str], list[Message]], timing: Timing
    ) -> None:
        self._timing = timing
        self._store = store
        self._firing = firing
        self._settings = Settings(watch=(), state_dir="")
        self.senders = Senders((), store, firing)
        self._pinger: Pinger | None = None
        self._server: StatusServer | None = None

    def apply(self, settings: Settings) -> None:
        """Serve and send by these settings. Raises ListenError, and then changes nothing."""
        if settings.http != self._settings.http:
            try:
                self._serve(settings)
            except ListenError:
                self._serve(self._settings)
                raise
        self.senders.stop(0)
        self.senders = Senders(settings.destinations, self._store, self._firing, self._timing)
        self.senders.start()
        if self._pinger:
            self._pinger.stop()
            self._pinger = None
        if settings.heartbeat:
            self._pinger = Pinger(settings.heartbeat, self._healthy)
            self._pinger.start()
        self._settings = settings

    def stop(self) -> None:
        if self._pinger:
            self._pinger.stop()
        if self._server:
            self._server.stop()
        self.senders.stop(_LAST_MESSAGES)

    def _healthy(self) -> bool:
        health = self._store.health()
        return health.ok and health.swept_at is not None

    def _serve(self, settings: Settings) -> None:
        if self._server:
            self._server.stop()
            self._server = None
        if http := settings.http:
            from watcher.web.server import StatusServer

            server = StatusServer(
                http, StoredFleet(self._store), settings.state_dir, settings.config_file
            )
            try:
                server.start()
            except OSError as error:
                raise ListenError(
                    f"cannot listen on {http.host}:{http.port}: {error.strerror or error};"
                    " change `http.listen`"
                ) from error
            self._server = server
