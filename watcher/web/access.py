"""Who may read the page."""

import hmac
import ipaddress
import socket
from base64 import b64decode
from urllib.parse import urlsplit

from watcher.settings import Http


def is_own_host(header: str, http: Http) -> bool:
    """Stops DNS rebinding, where another site points its own name at this machine.

    That takes a name, so any address passes. Nothing is looked up, since a resolver can hang.
    """
    name = _host_name(header)
    try:
        ipaddress.ip_address(name)
    except ValueError:
        machine = socket.gethostname()
        own = ("localhost", machine, machine.partition(".")[0], http.host, *http.allowed_hosts)
        return bool(name) and name in map(_host_name, own)
    return True


def has_token(authorization: str, http: Http) -> bool:
    """As a Bearer token, or as the password of Basic, for which every browser has a prompt."""
    if http.token is None:
        return True
    scheme, _, credentials = authorization.partition(" ")
    given = credentials.strip().encode("latin-1")  # undoes WSGI's decoding
    if scheme.lower() == "basic":
        try:
            given = b64decode(given).partition(b":")[2]
        except ValueError:
            return False
    elif scheme.lower() != "bearer":
        return False
    return hmac.compare_digest(given, http.token.reveal().encode(errors="surrogateescape"))


def _host_name(host_and_port: str) -> str:
    try:
        return (urlsplit(f"//{host_and_port}").hostname or "").rstrip(".")
    except ValueError:
        return ""
