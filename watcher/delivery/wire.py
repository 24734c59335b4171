"""What an attempt does on the network, seen below Apprise, whose plugins return only False.

Three public methods are wrapped, and behave as ever on a thread that is not making an attempt.
"""

import functools
import smtplib
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from requests import Response


class Connections:
    """The sockets that one thread opens, so that another can cut them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._copies: list[socket.socket] = []  # TLS takes over the original's descriptor
        self._is_cut = False

    def add(self, connection: socket.socket) -> None:
        with self._lock:
            if self._is_cut:
                raise TimeoutError
            self._copies.append(
                socket.fromfd(connection.fileno(), connection.family, connection.type)
            )

    def cut(self) -> None:
        """Wakes whatever waits on them, and refuses any more."""
        with self._lock:
            self._is_cut = True
            for copy in self._copies:
                with copy, suppress(OSError):
                    copy.shutdown(socket.SHUT_RDWR)
            self._copies.clear()


class Transcript:
    """The answers to one call of a plugin."""

    def __init__(self, receipts: set[object], mail_timeout: float) -> None:
        self.replies: list[Response] = []
        self.errors: list[BaseException] = []
        self.receipts = receipts  # who has the message, kept from one attempt to the next
        self.mail_timeout = mail_timeout


class _Current(threading.local):
    connections: Connections | None = None
    transcript: Transcript | None = None


current = _Current()


@contextmanager
def tracking(connections: Connections) -> Iterator[None]:
    _wrap_connect()
    current.connections = connections
    try:
        yield
    finally:
        current.connections = None
        connections.cut()


@contextmanager
def recording(transcript: Transcript) -> Iterator[None]:
    with _wrapping:
        _wrap_http()
        _wrap_mail()
    current.transcript = transcript
    try:
        yield
    finally:
        current.transcript = None


_wrapping = threading.Lock()


@functools.cache
def _wrap_connect() -> None:
    connect = socket.socket.connect

    def tracked_connect(self: socket.socket, address: Any) -> None:
        if current.connections and self.family in (socket.AF_INET, socket.AF_INET6):
            current.connections.add(self)
        connect(self, address)

    socket.socket.connect = tracked_connect  # type: ignore[assignment,method-assign]


@functools.cache
def _wrap_http() -> None:
    from requests import Session

    request = Session.request

    def recorded_request(*arguments: Any, **options: Any) -> "Response":
        reply = request(*arguments, **options)
        if current.transcript:
            current.transcript.replies.append(reply)
        return reply

    Session.request = recorded_request  # type: ignore[method-assign]


@functools.cache
def _wrap_mail() -> None:
    sendmail = smtplib.SMTP.sendmail

    def recorded_sendmail(
        self: smtplib.SMTP, from_addr: str, to_addrs: Sequence[str], *rest: Any, **options: Any
    ) -> dict[str, tuple[int, bytes]]:
        if (transcript := current.transcript) is None:
            return sendmail(self, from_addr, to_addrs, *rest, **options)
        # The plugin keeps track of `to` alone, and sends `cc` and `bcc` a copy with each.
        lacking = [each for each in to_addrs if ("mail", each) not in transcript.receipts]
        if not lacking:
            return {}
        if self.sock:  # the plugin has one timeout, and giving up now would repeat the mail
            self.sock.settimeout(transcript.mail_timeout)
        refused = sendmail(self, from_addr, lacking, *rest, **options)
        transcript.receipts.update(("mail", each) for each in lacking if each not in refused)
        if refused:
            transcript.errors.append(smtplib.SMTPRecipientsRefused(refused))
        return refused

    smtplib.SMTP.sendmail = recorded_sendmail  # type: ignore[method-assign]
