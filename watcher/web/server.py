"""Serves the status page on threads of its own, so that it never holds up the daemon."""

import ipaddress
import logging
import socket
import threading
from collections.abc import Callable
from typing import Any

from waitress import wasyncore
from waitress.server import create_server

from watcher.model.status import Fleet
from watcher.settings import Http
from watcher.web.app import create_app

_STOP_SECONDS = 2


class StatusServer:
    def __init__(self, http: Http, fleet: Fleet, config: str | None = None) -> None:
        """`config` is the file that the commands on the page should name."""
        self.port = http.port  # once started, the real one even where 0 asked for any
        self._http, self._fleet, self._config = http, fleet, config
        self._stop: Callable[[], None] | None = None

    def start(self) -> None:
        """Raises OSError if it cannot listen."""
        listener = _listen(self._http)
        self.port = listener.getsockname()[1]
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # warns of any request waiting
        channels: dict[int, Any] = {}
        server: Any = create_server(
            create_app(self._http, self._fleet, self._config),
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


def _listen(http: Http) -> socket.socket:
    found = socket.getaddrinfo(http.host, http.port, type=socket.SOCK_STREAM)
    family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    if http.token is None and not ipaddress.ip_address(address[0]).is_loopback:
        raise PermissionError(f"{http.host} is not a loopback address, so http.token must be set")
    return socket.create_server(address, family=family)
