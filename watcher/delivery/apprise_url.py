"""One Apprise URL. This is the only module that imports apprise; import it only where needed.

Plugins are called directly. `Apprise.notify` would honour `optional=` and `retry=`, which hide
failures from the outbox, and its thread pool would keep a stopping daemon alive.
"""

import difflib
import html
import logging
import re
import sys
import threading
from typing import Any

from apprise import Apprise, AppriseAsset, AppriseAttachment, NotifyFormat, NotifyType
from apprise.attachment.memory import AttachMemory
from apprise.plugins import N_MGR, url_to_dict
from apprise.plugins.slack import CHANNEL_RE

from watcher.delivery.failure import DeliveryError, from_exception, from_status, mute_library_logs
from watcher.delivery.layout import PICTURE_NAME, RenderedMessage, Room

_SLACK_TEXT_BYTES = 7500  # well below Apprise's limit, lest Slack cut the end off a digest
_READ_TIMEOUT = 15.0  # Apprise's 4 s would repeat each message to a server that is merely slow
_UPLOAD_TIMEOUT = 4.0  # the next alert waits behind a picture
_ERROR_IN_BODY = re.compile(r"""Response Details:\s+b'(?:.*"error": ?")?([a-z_]+)["']""")
_PINGS_FROM_PLAIN_TEXT = ("NotifyDiscord", "NotifyMattermost", "NotifyRocketChat")
_ENCODE = "in a password, write # / ? @ as %23 %2F %3F %40"
_NO_HOST = f"its host is missing or malformed; {_ENCODE}"
_ASSET = AppriseAsset(
    app_id="watcher", app_desc="watcher", app_url="", image_url_mask="", image_url_logo=""
)
_loading = threading.Lock()  # Apprise loads its plugins on first use


class _Clues(threading.local):
    """What this thread's plugin let slip. It returns only False, whatever went wrong."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.errors: list[DeliveryError] = []
        self.replies: list[tuple[int, str]] = []  # HTTP status, and the error that the body names
        self.copy_refused = False


class _ClueReader(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text, handling = record.getMessage(), sys.exception()
        if handling and "Exception" in text[:20]:
            _clues.errors.append(from_exception(handling))
        elif record.levelno < logging.WARNING:
            if _clues.replies and (name := _ERROR_IN_BODY.match(text)):
                _clues.replies[-1] = _clues.replies[-1][0], name[1]
        elif status := re.search(r"error=(\d{3})\b", text):
            _clues.replies.append((int(status[1]), ""))
        elif code := re.match(r"SMTP recipient .* was refused: (\d{3})", text):
            reason = f"SMTP {code[1]}: a recipient was refused"
            _clues.errors.append(DeliveryError(reason, lasting=True))
            _clues.copy_refused = True


_clues = _Clues()
mute_library_logs()
logging.getLogger("apprise").setLevel(logging.DEBUG)
logging.getLogger("apprise").addHandler(_ClueReader())


class Receipts:
    """Which recipients have a message, so that a retry or a picture does not repeat it to them."""

    def __init__(self) -> None:
        self.delivered: set[object] = set()
        self.notes: dict[object, object] = {}

    def attach_to(self, plugin: Any) -> None:
        """Plugins report to these hooks, which Apprise backs only during its own retries."""
        plugin.is_delivered = lambda key, *_, **__: key in self.delivered
        plugin.mark_delivered = lambda key, *_, **__: self.delivered.add(key)
        plugin.remember = lambda key, value, *_, **__: self.notes.update({key: value})
        plugin.recall = lambda key, default=None, *_, **__: self.notes.get(key, default)


class AppriseUrl:
    """Cheap to make, and made afresh for each attempt. Raises DeliveryError for a bad URL."""

    def __init__(self, url: str, receipts: Receipts | None = None) -> None:
        self._url = url
        with _loading:
            self._plugin = plugin = _load(url)
        self._receipts = receipts or Receipts()
        self._receipts.attach_to(plugin)
        kind = type(plugin).__name__
        self._is_slack = kind == "NotifySlack"
        self.takes_html = kind == "NotifyEmail"
        self.takes_uploads = self._is_slack and plugin.mode == "bot"
        if self._is_slack:
            self._adapt_slack()
        if self.takes_html:
            plugin.inline = True

    @property
    def room(self) -> Room:
        plugin = self._plugin
        body = min(plugin.body_maxlen, _SLACK_TEXT_BYTES) if self._is_slack else plugin.body_maxlen
        return Room(title=plugin.title_maxlen, body=body, lines=plugin.body_max_line_count)

    def send(self, letter: RenderedMessage) -> None:
        title, body = letter.title, letter.html or letter.text
        if type(self._plugin).__name__ in _PINGS_FROM_PLAIN_TEXT:
            title, body = _without_mentions(title), _without_mentions(body)
        if self._is_slack and self._plugin.mode in ("workflow", "trigger"):
            title = html.escape(title, quote=False)  # the plugin does so in the other modes only
        self._call(
            self._plugin.notify,
            title=title,
            body=body,
            body_format=NotifyFormat.HTML if letter.html else NotifyFormat.TEXT,
            notify_type=NotifyType(letter.tone),
            attach=_attachment(letter.picture) if letter.picture else None,
            overflow="upstream" if letter.html else "truncate",
        )

    def upload(self, picture: bytes) -> None:
        """Share a picture where the message just sent went. The receipts skip the text."""
        self._plugin.socket_read_timeout = _UPLOAD_TIMEOUT
        self._call(self._plugin.send, body="", attach=_attachment(picture))

    def _call(self, method: Any, **arguments: Any) -> None:
        _clues.clear()
        try:
            if method(**arguments):
                return
        except Exception as error:
            raise from_exception(error) from None
        if _clues.copy_refused:  # the server took the mail for its other addressees
            self._receipts.delivered.add("copy")
        errors = _clues.errors + [
            from_status(status, name if self._is_slack_error(name) else "")
            for status, name in _clues.replies
        ]
        unexplained = DeliveryError(f"{self._plugin.service_name} did not take it", content=True)
        raise min(errors, key=lambda error: error.lasting, default=unexplained)

    def _is_slack_error(self, name: str) -> bool:
        return self._is_slack and name not in self._url

    def _adapt_slack(self) -> None:
        plugin, post = self._plugin, self._plugin._send
        plugin.request_rate_per_sec = 0  # Slack allows bursts, and answers 429 to a long one
        plugin.include_footer = plugin.include_image = False

        def checked_post(url: str, payload: dict[str, Any], **options: Any) -> Any:
            for attachment in payload.get("attachments", ()):
                if "title" in attachment:  # what a phone's lock screen shows
                    attachment["fallback"] = attachment["title"]
            reply = post(url, payload, **options)
            # The plugin takes any reply with a capital OK in it for a success.
            if url.endswith("chat.postMessage") and reply and not reply.get("ok"):
                name = re.match("[a-z_]*", str(reply.get("error", "")))
                _clues.replies.append((200, name[0] if name else ""))
                return False
            return reply

        plugin._send = checked_post


def url_problem(url: str) -> str | None:
    """Why Apprise cannot use this URL, in words that quote none of it."""
    try:
        AppriseUrl(url)
    except DeliveryError as error:
        return str(error)
    return None


def _without_mentions(text: str) -> str:
    return re.sub(r"@(?=(everyone|here|channel|all)\b|[!&]?\d+>)", "@\N{ZERO WIDTH SPACE}", text)


def _attachment(picture: bytes) -> Any:
    file = AttachMemory(picture, PICTURE_NAME, "image/png")  # type: ignore[no-untyped-call]
    return AppriseAttachment(file)


def _load(url: str) -> Any:
    scheme, separator, _ = url.strip().partition("://")
    if not separator:
        raise DeliveryError("it does not start with a scheme, such as slack:// or mailtos://")
    try:
        parsed = url_to_dict(url.strip())  # type: ignore[no-untyped-call]
    except Exception:
        parsed = None
    if not parsed:
        raise DeliveryError(_why_unparsed(scheme.lower()))
    plugin_class = N_MGR[parsed["schema"]]
    is_mail = plugin_class.__name__ == "NotifyEmail"
    for option in ("format", "emojis"):  # they would turn names into markup
        parsed.pop(option, None)
    parsed.setdefault("rto", _READ_TIMEOUT)
    try:
        plugin: Any = Apprise.instantiate(parsed, asset=_ASSET, suppress_exceptions=False)
    except Exception as error:
        raise DeliveryError(_why_refused(plugin_class.service_name, str(error))) from None
    if plugin is None:
        raise DeliveryError(f"{plugin_class.service_name} needs a package that is not installed")
    if isinstance(plugin.port, int) and not 0 < plugin.port < 65536:
        raise DeliveryError(f"its port is out of range; {_ENCODE}")
    if plugin_class.__name__ == "NotifySlack" and not all(map(_is_channel, plugin.channels)):
        raise DeliveryError("Apprise cannot use a channel's name; give its ID, as in /+C0123ABC")
    if is_mail and not plugin.smtp_host:
        raise DeliveryError(_NO_HOST)
    if is_mail and (plugin.invalid_targets or not plugin.targets):
        raise DeliveryError(f"a recipient is not an email address; {_ENCODE}")
    return plugin


def _is_channel(target: str | None) -> bool:
    return target is None or "@" in target[1:] or bool(CHANNEL_RE.match(target))


def _why_unparsed(scheme: str) -> str:
    if scheme in ("http", "https"):
        return (
            "it is not a webhook address that Apprise knows; Slack's look like "
            "https://hooks.slack.com/services/T…/B…/…, and your own endpoint takes jsons://"
        )
    if scheme in N_MGR:
        return _NO_HOST
    known = N_MGR.schemas()  # type: ignore[no-untyped-call]
    close = difflib.get_close_matches(scheme, known, n=1)
    return "Apprise does not know its scheme" + (f"; did you mean {close[0]}://?" if close else "")


def _why_refused(service: str, complaint: str) -> str:
    """The complaint quotes the URL, so it only chooses among our own words."""
    if "~From~" in complaint:
        return f"it lacks a host or a sender (from=name@example.org); {_ENCODE}"
    if re.search("token|key", complaint, re.IGNORECASE):
        return f"a {service} token is missing or malformed"
    return f"a part that {service} needs is missing or malformed"
