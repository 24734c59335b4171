"""One Apprise URL. This is the only module that imports apprise; import it only where needed.

Plugins are called directly. `Apprise.notify` would honour `optional=` and `retry=`, which hide
failures from the outbox, and its thread pool would keep a stopping daemon alive. The private parts
used here are listed in tests/delivery/test_apprise_parts.py.
"""

import difflib
import hashlib
import html
import ipaddress
import re
import threading
from email.header import Header
from functools import partial
from typing import Any
from urllib.parse import parse_qs

import requests
from apprise import Apprise, AppriseAsset, AppriseAttachment, NotifyFormat, NotifyType
from apprise.attachment.memory import AttachMemory
from apprise.conversion import convert_between
from apprise.plugins import N_MGR, url_to_dict
from apprise.plugins.jira import JIRA_API_LOOKUP
from apprise.plugins.opsgenie import OPSGENIE_API_LOOKUP
from apprise.plugins.slack import CHANNEL_RE

from watcher.delivery import http, replies
from watcher.delivery.failure import DeliveryError, from_exception
from watcher.delivery.layout import PICTURE_NAME, RenderedMessage, Room
from watcher.delivery.recording import Answers, recording

_SLACK_TEXT_BYTES = 7500  # well below Apprise's limit, lest Slack cut the end off a digest
_READ_TIMEOUT = 15.0  # Apprise's 4 s would repeat each message to a server that is merely slow
_UPLOAD_TIMEOUT = 4.0  # the next alert waits behind a picture
_MAIL_TIMEOUT = 120.0  # for a server to accept a mail
_MARKUP_MARGIN = 32  # characters, for what a plugin puts around the title
_ALERT_APIS = {"NotifyOpsgenie": OPSGENIE_API_LOOKUP, "NotifyJira": JIRA_API_LOOKUP}
_PRIORITIES = {"failure": 1, "warning": 3, "success": 5, "info": 5}  # theirs: P1 is the most urgent
_PINGS_FROM_PLAIN_TEXT = ("NotifyDiscord", "NotifyMattermost", "NotifyRocketChat")
_ENCODE = "in a password, write # / ? @ as %23 %2F %3F %40"
_NO_HOST = f"its host is missing or malformed; {_ENCODE}"
_ASSET = AppriseAsset(
    app_id="watcher", app_desc="watcher", app_url="", image_url_mask="", image_url_logo=""
)
_loading = threading.Lock()  # Apprise loads its plugins on first use


class Receipts:
    """Which recipients have a message, so that a retry or a picture does not repeat it to them."""

    def __init__(self) -> None:
        self.delivered: set[object] = set()
        self.notes: dict[object, object] = {}

    def attach_to(self, plugin: Any) -> None:
        """Back the hooks that plugins report to, as Apprise does only during its own retries."""
        plugin.is_delivered = lambda key, *_, **__: key in self.delivered
        plugin.mark_delivered = lambda key, *_, **__: self.delivered.add(key)
        plugin.remember = lambda key, value, *_, **__: self.notes.update({key: value})
        plugin.recall = lambda key, default=None, *_, **__: self.notes.get(key, default)


class AppriseUrl:
    """Sends to one URL, and is made afresh for each attempt. A bad URL raises DeliveryError."""

    def __init__(self, url: str, receipts: Receipts | None = None) -> None:
        self._url = url
        with _loading:
            self._plugin = plugin = _load(url)
        self._receipts = receipts or Receipts()
        self._receipts.attach_to(plugin)
        self._kind = kind = type(plugin).__name__
        self._is_slack = kind == "NotifySlack"
        self.takes_html = kind == "NotifyEmail"
        self.takes_uploads = self._is_slack and plugin.mode == "bot"
        if self._is_slack:
            self._adapt_slack()
        if self.takes_html:
            plugin.inline = True
            _protect_password(plugin)

    @property
    def room(self) -> Room:
        plugin = self._plugin
        body = min(plugin.body_maxlen, _SLACK_TEXT_BYTES) if self._is_slack else plugin.body_maxlen
        markup = plugin.resolve_format(NotifyFormat.TEXT)
        if markup == NotifyFormat.TEXT:
            return Room(plugin.title_maxlen, body, plugin.body_max_line_count)
        escape = partial(convert_between, NotifyFormat.TEXT, markup)
        return Room(plugin.title_maxlen, body - _MARKUP_MARGIN, plugin.body_max_line_count, escape)

    def send(self, rendered: RenderedMessage) -> None:
        if self.takes_html:
            self._add_mail_headers(rendered.thread)
        self._call(
            self._plugin.notify,
            **self._content(rendered),
            notify_type=NotifyType(rendered.tone),
            attach=_attachment(rendered.picture) if rendered.picture else None,
            overflow="upstream" if self.takes_html else "truncate",
        )

    def open_page(self, key: str, rendered: RenderedMessage) -> None:
        plugin = self._plugin
        if self._kind == "NotifyPagerDuty":
            plugin.action, plugin.dedup = "trigger", key
        else:
            plugin.action, plugin.alias = "new", key
            if "priority" not in parse_qs(self._url.partition("?")[2].lower()):
                plugin.priority = _PRIORITIES[rendered.tone]
        self.send(rendered)

    def resolve_page(self, key: str, rendered: RenderedMessage) -> None:
        plugin = self._plugin
        if self._kind == "NotifyPagerDuty":
            plugin.action, plugin.dedup = "resolve", key
            self.send(rendered)
            return
        # These plugins close only what the same object has opened.
        alerts = _ALERT_APIS[self._kind][plugin.region_name]
        http.call(
            "POST",
            f"{alerts}/{key}/close?identifierType=alias",
            {"source": "watcher", "note": rendered.text},
            headers={"Authorization": f"GenieKey {plugin.apikey}"},
            verify=plugin.verify_certificate,
        )

    def _content(self, rendered: RenderedMessage) -> dict[str, Any]:
        """Return the title and the body in a form that this service shows as text."""
        title, body = rendered.title, rendered.html or rendered.text
        if self._kind == "NotifyGoogleChat":  # it has no escapes, and shows Markdown's as they are
            return {"body": _code_block(f"{title}\n{body}")}
        if self._kind in _PINGS_FROM_PLAIN_TEXT:
            title, body = _without_mentions(title), _without_mentions(body)
        if self._is_slack and self._plugin.mode in ("workflow", "trigger"):
            title = html.escape(title, quote=False)  # the plugin does so in the other modes only
        if self.takes_html and "=?" in title:  # or a mail client would decode that part
            title = Header(title, "utf-8").encode()
        body_format = NotifyFormat.HTML if rendered.html else NotifyFormat.TEXT
        return {"title": title, "body": body, "body_format": body_format}

    def _add_mail_headers(self, thread: str) -> None:
        """Make all mail about one run answer the same first mail, which need not exist."""
        headers = {"Auto-Submitted": "auto-generated"}
        if thread:
            first = f"<{hashlib.sha256(ascii(thread).encode()).hexdigest()[:32]}@watcher.invalid>"
            headers |= {"In-Reply-To": first, "References": first}
        self._plugin.headers = headers | self._plugin.headers

    def upload(self, picture: bytes) -> None:
        """Share a picture where the message just sent went. The receipts skip the text."""
        self._plugin.socket_read_timeout = _UPLOAD_TIMEOUT
        self._call(self._plugin.send, body="", attach=_attachment(picture))

    def _call(self, method: Any, **arguments: Any) -> None:
        patience = max(_MAIL_TIMEOUT, self._plugin.socket_read_timeout)
        answers = Answers(self._receipts.delivered, patience)
        had = set(self._receipts.delivered)
        try:
            with recording(answers):
                taken = method(**arguments)
        except Exception as error:
            raise from_exception(error) from None
        for reply in answers.replies:
            if refused := replies.refusal_in_body(reply, self._kind):
                self._receipts.delivered &= had  # the plugin took it for a success
                raise refused
        if taken:
            return
        errors = [from_exception(error) for error in answers.errors] + [
            replies.refusal(reply, self._url if self._is_slack else "")
            for reply in answers.replies
            if not reply.ok or (self._is_slack and not _slack_took(reply))
        ]
        unexplained = DeliveryError(f"{self._plugin.service_name} did not take it", unclear=True)
        raise min(errors, key=lambda each: (each.lasting, -each.retry_after), default=unexplained)

    def _adapt_slack(self) -> None:
        plugin, post = self._plugin, self._plugin._send
        plugin.request_rate_per_sec = 0  # Slack allows bursts, and answers 429 to a long one
        plugin.include_footer = plugin.include_image = False

        def checked_post(url: str, payload: dict[str, Any], **options: Any) -> Any:
            for attachment in payload.get("attachments", ()):
                if "title" in attachment:  # what a phone's lock screen shows
                    attachment["fallback"] = attachment["title"]
                    attachment["mrkdwn_in"] = []  # so that * and _ in a command stay as they are
            reply = post(url, payload, **options)
            # The plugin takes any reply with a capital OK in it for a success.
            if url.endswith("chat.postMessage") and reply and not reply.get("ok"):
                return False
            return reply

        plugin._send = checked_post


def _slack_took(reply: requests.Response) -> bool:
    return reply.text == "ok" or bool(re.search(r'"ok": ?true', reply.text))


def url_problem(url: str) -> str | None:
    """Say why Apprise cannot use this URL, in words that quote none of it."""
    try:
        AppriseUrl(url)
    except DeliveryError as error:
        return str(error)
    return None


def _without_mentions(text: str) -> str:
    return re.sub(r"@(?=(everyone|here|channel|all)\b|[!&]?\d+>)", "@\N{ZERO WIDTH SPACE}", text)


def _code_block(text: str) -> str:
    """Fence text for Google Chat, breaking whatever would end the fence, ping or make a link."""
    inert = re.sub(r"`(?=``)|<(?=users/|\w+:)", "\\g<0>\N{ZERO WIDTH SPACE}", text)
    return f"```\n{inert}\n```"


def _protect_password(mail: Any) -> None:
    """Require STARTTLS of a mail server on another machine, if a password is to be sent to it."""
    try:
        is_local = ipaddress.ip_address(mail.smtp_host.strip("[]")).is_loopback
    except ValueError:
        is_local = mail.smtp_host.lower() == "localhost"
    if mail.password and mail.secure_mode == "insecure" and not is_local:
        mail.secure_mode = "starttls"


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
    """Choose our own words for Apprise's complaint, which quotes the URL."""
    if "~From~" in complaint:
        return f"it lacks a host or a sender (from=name@example.org); {_ENCODE}"
    if re.search("token|key", complaint, re.IGNORECASE):
        return f"a {service} token is missing or malformed"
    return f"a part that {service} needs is missing or malformed"
