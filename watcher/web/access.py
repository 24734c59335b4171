"""Who may read the page."""

import hmac
import ipaddress
import socket
from datetime import timedelta
from enum import Enum, auto
from urllib.parse import urlsplit

from flask import Request, Response

from watcher.model.secret import Secret
from watcher.settings import Http

_SIGNED_IN_FOR = timedelta(days=30)


def is_own_host(header: str, http: Http) -> bool:
    """Return whether the Host header names this machine, which stops DNS rebinding.

    That attack needs a name, so any address passes. Nothing is looked up: a resolver can hang.
    """
    name = _host_name(header)
    try:
        ipaddress.ip_address(name)
    except ValueError:
        machine = socket.gethostname()
        own = ("localhost", machine, machine.partition(".")[0], http.host, *http.allowed_hosts)
        return bool(name) and name in map(_host_name, own)
    return True


class Credential(Enum):
    """What a request offered."""

    NONE = auto()
    WRONG = auto()
    RIGHT = auto()


class Gate:
    """Checks the token. A browser that has signed in by a link sends a cookie in its place."""

    def __init__(self, token: Secret, port: int) -> None:
        self._token = token.reveal().encode(errors="surrogateescape")
        self._cookie_name = f"watcher-{port}"  # a host's cookies are shared by all its ports
        self._cookie = hmac.new(self._token, b"cookie", "sha256").hexdigest()

    def check(self, request: Request) -> Credential:
        offers = [(each.encode(), self._token) for each in request.args.getlist("token")]
        if header := request.authorization:
            offers.append(((header.password or "").encode(), self._token))
            if header.type == "bearer":  # read whole, since `header.token` loses one with `=` in it
                bearer = request.headers["Authorization"].partition(" ")[2].strip()
                offers.append((bearer.encode("latin-1"), self._token))  # undoes WSGI's decoding
        if cookie := request.cookies.get(self._cookie_name):
            offers.append((cookie.encode(), self._cookie.encode()))
        if any(hmac.compare_digest(given, wanted) for given, wanted in offers):
            return Credential.RIGHT
        return Credential.WRONG if offers else Credential.NONE

    def remember(self, response: Response, *, secure: bool) -> None:
        """Keep this browser signed in, also when it follows a link in an alert."""
        response.set_cookie(
            self._cookie_name,
            self._cookie,
            _SIGNED_IN_FOR,
            secure=secure,
            httponly=True,
            samesite="Lax",
        )


def _host_name(host_and_port: str) -> str:
    try:
        return (urlsplit(f"//{host_and_port}").hostname or "").rstrip(".")
    except ValueError:
        return ""
