"""Why an attempt failed, in words that cannot hold a secret.

Libraries and servers quote URLs and passwords in their errors, so none of their text is passed
on: a reason is built from codes and exception types alone.
"""

import logging
import os
import re
import smtplib
import socket
import ssl
from collections.abc import Iterator
from http import HTTPStatus

_ABOUT_THE_CONTENT = (400, 413, 414, 422)
_SLACK_ABOUT_THE_CONTENT = re.compile(r"too_(long|large)|invalid_(attachments|blocks|payload)")
_SLACK_PASSING = re.compile(r"rate_?limited|timeout|unavailable|(internal|fatal)_error")


class DeliveryError(Exception):
    """An attempt failed.

    With `lasting`, trying again will not help. With `content`, sending something else might.
    With `unclear`, the service did not say which.
    """

    def __init__(
        self, reason: str, *, lasting: bool = False, content: bool = False, unclear: bool = False
    ) -> None:
        super().__init__(reason)
        self.lasting = lasting or content
        self.content = content
        self.unclear = unclear
        self.revoked = False  # the service has said that this URL is of no more use
        self.retry_after = 0.0  # seconds that the service asked for


def mute_library_logs() -> None:
    """Keep out of our log the libraries that write whole URLs, tokens included."""
    for name in ("apprise", "urllib3", "requests_oauthlib", "oauthlib"):
        logger = logging.getLogger(name)
        logger.propagate = False
        if not logger.handlers:
            logger.addHandler(logging.NullHandler())


def from_status(status: int, slack_error: str = "") -> DeliveryError:
    phrase = next((each.phrase for each in HTTPStatus if each == status), "")
    reason = f"HTTP {status} {phrase}".strip()
    if status == HTTPStatus.OK:
        reason = f"Slack answered {slack_error}" if slack_error else "the reply was not a success"
    elif slack_error:
        reason += f" ({slack_error})"
    content = status in _ABOUT_THE_CONTENT or bool(_SLACK_ABOUT_THE_CONTENT.search(slack_error))
    passing = status >= 500 or status in (408, 429) or _SLACK_PASSING.search(slack_error)
    return DeliveryError(reason, lasting=not passing, content=content)


def from_exception(error: BaseException) -> DeliveryError:
    if isinstance(error, DeliveryError):
        return error
    for cause in _chain(error):
        if reason := _reason(cause):
            code = min(_smtp_codes(cause), default=0)  # so one that may pass counts first
            lasting = 500 <= code < 600
            too_large = code == 552  # may come as early as the sender's name
            content = too_large or (lasting and isinstance(cause, smtplib.SMTPDataError))
            return DeliveryError(reason, lasting=lasting, content=content)
    # Text that cannot be encoded, for one, ends here.
    return DeliveryError(type(error).__name__, content=not isinstance(error, OSError))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _smtp_codes(error: BaseException) -> list[int]:
    if isinstance(error, smtplib.SMTPRecipientsRefused):
        return sorted({code for code, _ in error.recipients.values()})
    return [error.smtp_code] if isinstance(error, smtplib.SMTPResponseException) else []


def _reason(error: BaseException) -> str:
    match error:
        case smtplib.SMTPAuthenticationError():
            return f"SMTP {error.smtp_code}: the login was refused"
        case smtplib.SMTPRecipientsRefused():
            return f"SMTP {', '.join(map(str, _smtp_codes(error)))}: a recipient was refused"
        case smtplib.SMTPResponseException(smtp_code=530):
            return "SMTP 530: the server wants TLS or a login (use mailtos://user:password@host)"
        case smtplib.SMTPSenderRefused() if error.smtp_code != 552:
            return f"SMTP {error.smtp_code}: the sender was refused"
        case smtplib.SMTPResponseException():
            return f"SMTP {error.smtp_code}: the server refused the message"
        case smtplib.SMTPNotSupportedError():
            return (
                "the mail server offers no STARTTLS or no login; a password is sent only over TLS"
            )
        case ssl.SSLCertVerificationError():
            return "the server's TLS certificate is not trusted, or is for another name"
        case ssl.SSLError():
            return "the TLS handshake failed"
        case socket.gaierror():
            return "the host name was not found"
        case TimeoutError():
            return "no answer in time"
        case OSError(errno=int(code)):
            return os.strerror(code).lower()
        case ConnectionError() | smtplib.SMTPServerDisconnected() if not error.__context__:
            return "the server closed the connection"
    return ""
