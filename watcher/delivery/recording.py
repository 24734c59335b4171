"""Records what servers answer an Apprise plugin, which itself returns only True or False.

Importing this wraps three methods of `requests` and `smtplib`, and listens to Apprise's log. All
behave as ever outside `recording`, and on other threads.
"""

import json
import logging
import smtplib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from requests import Response, Session

from watcher.delivery import http
from watcher.delivery.attempt import cut_at_limit


class Answers:
    """The answers to one call of a plugin."""

    def __init__(self, receipts: set[object], mail_timeout: float) -> None:
        self.replies: list[Response] = []
        self.errors: list[BaseException] = []
        self.receipts = receipts  # who has the message, kept from one attempt to the next
        self.mail_timeout = mail_timeout


_current: ContextVar[Answers | None] = ContextVar("answers", default=None)


@contextmanager
def recording(answers: Answers) -> Iterator[None]:
    before = _current.set(answers)
    try:
        yield
    finally:
        _current.reset(before)


def _recorded_request(session: Session, *arguments: Any, **options: Any) -> Response:
    if (answers := _current.get()) is None:
        return _request(session, *arguments, **options)
    http.limit(session)
    answers.replies.append(reply := _request(session, *arguments, **options))
    return reply


def _limited_getreply(server: smtplib.SMTP) -> tuple[int, bytes]:
    if server.sock:
        cut_at_limit(server.sock)
    return _getreply(server)


def _recorded_sendmail(
    server: smtplib.SMTP, from_addr: str, to_addrs: Sequence[str], *rest: Any, **options: Any
) -> dict[str, tuple[int, bytes]]:
    if (answers := _current.get()) is None:
        return _sendmail(server, from_addr, to_addrs, *rest, **options)
    # The plugin keeps track of `to` alone, and sends `cc` and `bcc` a copy with each.
    lacking = [each for each in to_addrs if ("mail", each) not in answers.receipts]
    if not lacking:
        return {}
    if server.sock:  # the plugin has one timeout, and giving up now would repeat the mail
        server.sock.settimeout(answers.mail_timeout)
    refused = _sendmail(server, from_addr, lacking, *rest, **options)
    answers.receipts.update(("mail", each) for each in lacking if each not in refused)
    if refused:
        answers.errors.append(smtplib.SMTPRecipientsRefused(refused))
    return refused


class _ErrorReader(logging.Handler):
    """Takes the network error that a plugin is handling as it logs. The text is not read."""

    def emit(self, record: logging.LogRecord) -> None:
        error, answers = sys.exception(), _current.get()
        is_network = isinstance(error, OSError) and not isinstance(error, json.JSONDecodeError)
        if answers and error and is_network:
            answers.errors.append(error)


_request, _getreply, _sendmail = Session.request, smtplib.SMTP.getreply, smtplib.SMTP.sendmail
Session.request = _recorded_request  # type: ignore[assignment,method-assign]
smtplib.SMTP.getreply = _limited_getreply  # type: ignore[assignment,method-assign]
smtplib.SMTP.sendmail = _recorded_sendmail  # type: ignore[assignment,method-assign]
logging.getLogger("apprise").setLevel(logging.DEBUG)
logging.getLogger("apprise").addHandler(_ErrorReader())
