"""Delivery to Alertmanager's v2 API, which holds alerts as state that must be kept fresh."""

import time
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from urllib.parse import urlsplit

from watcher.delivery.channel import Channel
from watcher.delivery.failure import DeliveryError
from watcher.delivery.http import call
from watcher.delivery.layout import plain
from watcher.delivery.storms import Batch
from watcher.model.incident import Severity
from watcher.model.message import Kind, Message
from watcher.model.secret import Secret
from watcher.model.text import printable

_LIFETIME = 600.0  # several periods, and twice Alertmanager's default group_interval
_PER_REQUEST = 100
_API = "/api/v2/alerts"

_Key = tuple[str, str, Severity]  # rule, run, severity; no host, so that two watchers agree


class Alertmanager(Channel):
    def __init__(self, url: Secret, firing: Callable[[], list[Message]], period: float) -> None:
        self._period = period
        self._url = url
        self._firing = firing
        self._refresh_at = time.monotonic()

    def due_in(self) -> float:
        return max(0.0, self._refresh_at - time.monotonic())

    def send(self, batch: Batch, sent: Callable[[int], None]) -> None:
        refreshing = self.due_in() == 0
        now = time.time()
        firing = {_key(message): message for message in self._firing()}
        alerts = {
            key: _alert(key, firing[key], now + _LIFETIME) for key in (firing if refreshing else ())
        }
        changed = list((alerts | _changes(batch.messages, firing, now)).values())
        for start in range(0, len(changed), _PER_REQUEST):
            self._post(changed[start : start + _PER_REQUEST])
        if refreshing:
            self._refresh_at = time.monotonic() + self._period
        if changed:
            sent(len(batch.messages))

    def _post(self, alerts: list[dict[str, object]]) -> None:
        parts = urlsplit(self._url.reveal())
        url = parts._replace(path=parts.path.rstrip("/").removesuffix(_API) + _API).geturl()
        try:
            call("POST", url, alerts)
        except DeliveryError as error:
            if not error.content:
                raise
            call("POST", url, [alert | {"annotations": {}} for alert in alerts])


def _changes(
    messages: Sequence[Message], firing: Mapping[_Key, Message], now: float
) -> dict[_Key, dict[str, object]]:
    """Return the state in which these messages leave each alert."""
    alerts: dict[_Key, dict[str, object]] = {}
    raised: set[_Key] = set()

    def end(key: _Key, message: Message) -> None:
        """End an alert, unless another incident with the same labels is still open."""
        other = firing.get(key)
        alerts[key] = _alert(key, other or message, now + _LIFETIME if other else now)
        raised.discard(key)

    for message in messages:
        key = _key(message)
        if message.earlier:
            rule, severity = message.earlier
            end((rule, message.run, severity), message)
        # An alert that arrives already ended notifies nobody. So a one-off, or a fault that
        # opened and healed during an outage, fires and is left to expire.
        if message.kind is Kind.RESOLVED and key not in raised:
            end(key, message)
        else:
            alerts[key] = _alert(key, message, now + _LIFETIME)
            raised.add(key)
    return alerts


def _key(message: Message) -> _Key:
    return message.rule, message.run, message.severity


def _alert(key: _Key, message: Message, ends_at: float) -> dict[str, object]:
    rule, run, severity = key
    rendered = plain(message)
    return {
        "labels": {"alertname": printable(rule), "run": printable(run), "severity": str(severity)},
        "annotations": {
            "summary": rendered.title,
            "description": rendered.text,
            "host": printable(message.host),
        },
        # Left out, it would default to the end.
        "startsAt": datetime.fromtimestamp(min(message.created_at, ends_at), UTC).isoformat(),
        "endsAt": datetime.fromtimestamp(ends_at, UTC).isoformat(),
    }
