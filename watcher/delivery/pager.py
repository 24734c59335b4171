"""Delivery to PagerDuty, Opsgenie and Jira, where an alert stays open until its key is resolved."""

import hashlib
from collections.abc import Callable

from watcher.delivery.apprise_url import AppriseUrl
from watcher.delivery.channel import Channel
from watcher.delivery.failure import DeliveryError
from watcher.delivery.layout import RenderedMessage, plain, stand_ins
from watcher.delivery.storms import Batch
from watcher.model.incident import Severity
from watcher.model.message import Kind, Message
from watcher.settings import Destination


class Pager(Channel):
    def __init__(self, destination: Destination) -> None:
        self._url = destination.url

    def send(self, batch: Batch, sent: Callable[[int], None]) -> None:
        """Open or resolve the first message's page. A retry can repeat each step without harm."""
        message = batch.messages[0]
        key = _key(message, message.rule, message.severity)
        if message.kind not in (Kind.RESOLVED, Kind.FINISHED):
            self._call(AppriseUrl.open_page, key, message)
        # An event for a key that is open notifies nobody, so an escalation is a new page.
        if message.earlier:
            self._call(AppriseUrl.resolve_page, _key(message, *message.earlier), message)
        if message.kind in (Kind.RESOLVED, Kind.PASSED):
            self._call(AppriseUrl.resolve_page, key, message)
        sent(1)

    def _call(
        self, step: Callable[[AppriseUrl, str, RenderedMessage], None], key: str, message: Message
    ) -> None:
        service = AppriseUrl(self._url.reveal())
        try:
            step(service, key, plain(message, service.room))
        except DeliveryError as error:
            if not error.content:
                raise
            step(service, key, stand_ins(message)[-1])


def _key(message: Message, rule: str, severity: Severity) -> str:
    """Name the page. The host is left out, so that two watchers of one run agree."""
    one_off = message.created_at if message.kind in (Kind.NOTICE, Kind.PASSED) else None
    parts = (message.run, message.incident, rule, severity.value, one_off)
    return f"watcher-{hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]}"
