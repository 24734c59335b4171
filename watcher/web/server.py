"""Serves the status page on threads of its own, so that it never holds up the daemon."""

import logging
import socket
import threading
from collections.abc import Callable
from typing import Any

import structlog
from msgspec import structs
from waitress import wasyncore
from waitress.server import create_server

from watcher.model.secret import Secret
from watcher.model.status import Fleet
from watcher.settings import Http
from watcher.web.app import create_app
from watcher.web.token import new_token, store_token, stored_token

_STOP_SECONDS = 2

log = structlog.get_logger()


class StatusServer:
    def __init__(self, http: Http, fleet: Fleet, state_dir: str, config: str | None = None) -> None:
        """Prepare to serve. `config` is the file that the commands on the page should name."""
        self.port = http.port  # once started, the real one even where 0 asked for any
        self._http, self._fleet, self._config = http, fleet, config
        self._state_dir = state_dir
        self._stop: Callable[[], None] | None = None

    def start(self) -> None:
        """Start serving. Raises OSError if it cannot listen."""
        listener = _listen(self._http)
        self.port = listener.getsockname()[1]
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # warns of any request waiting
        http = structs.replace(self._http, port=self.port)
        token = http.token or _own_token(self._state_dir)
        channels: dict[int, Any] = {}
        server: Any = create_server(
            create_app(http, token, self._fleet, self._config),
            map=channels,
            sockets=[listener],
            ident="watcher",
            max_request_body_size=4096,  # no route takes a body, and a large one would go to disk
            asyncore_use_poll=True,  # select() fails in a process with many open files
            asyncore_loop_timeout=30,
        )
        thread = threading.Thread(target=server.run, name="http", daemon=True)
        thread.start()

        def stop() -> None:
            server.task_dispatcher.shutdown(timeout=_STOP_SECONDS)
            # The loop ends when it has no sockets left; only its own thread may close them.
            server.trigger.pull_trigger(lambda: wasyncore.close_all(channels))
            thread.join(_STOP_SECONDS)

        self._stop = stop

    def stop(self) -> None:
        stop, self._stop = self._stop, None
        if stop:
            stop()


def _own_token(state_dir: str) -> Secret:
    """Return the stored token, so that browsers stay signed in through a restart, or make one."""
    if stored := stored_token(state_dir):
        return stored
    token = new_token()
    try:
        store_token(state_dir, token)
    except OSError as error:  # watching matters more than the page
        log.warning("nobody can sign in to the page: its token is not stored", error=error.strerror)
    return token


def _listen(http: Http) -> socket.socket:
    found = socket.getaddrinfo(http.host, http.port, type=socket.SOCK_STREAM)
    family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    return socket.create_server(address, family=family)
