"""Delivery to an Apprise URL: one message or a digest, in the richest form that gets through."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import structlog
from msgspec import structs

from watcher.delivery.apprise_url import AppriseUrl, Receipts
from watcher.delivery.channel import Channel
from watcher.delivery.digest import digest
from watcher.delivery.failure import DeliveryError, from_exception
from watcher.delivery.layout import RenderedMessage, identity, plain, stand_ins
from watcher.delivery.storms import Batch
from watcher.model.curve import Chart
from watcher.model.message import Message
from watcher.settings import Destination

_UNCLEAR_TRIES = 6  # in full, over about a minute, before the message itself is suspected
_MAIL_LIMIT = 300.0  # a server may scan each copy before it accepts it

_Forms = Iterator[tuple[Sequence[Message], RenderedMessage]]

log = structlog.get_logger()


class _Notification:
    """The messages that one notification covers, and who has it."""

    def __init__(self) -> None:
        self.messages: Sequence[Message] = ()
        self.receipts = Receipts()

    def leads(self, waiting: Sequence[Message]) -> bool:
        return list(map(identity, self.messages)) == list(
            map(identity, waiting[: len(self.messages)])
        )


class Notifier(Channel):
    def __init__(self, destination: Destination) -> None:
        service = AppriseUrl(destination.url.reveal())
        self.time_limit = _MAIL_LIMIT if service.takes_html else None
        self._destination = destination
        self._half_sent: dict[tuple[float, str], _Notification] = {}  # by its first message
        self._unclear_refusals = 0  # in a row

    def warm_up(self) -> None:
        service = AppriseUrl(self._destination.url.reveal())
        if service.takes_html:
            from watcher.delivery.mail import template

            template()
        if service.takes_html or service.takes_uploads:
            self._picture(Chart(metric="loss", points=[(0, 1.0), (1, 0.5)]))

    def send(self, batch: Batch, sent: Callable[[int], None]) -> None:
        first = identity(batch.messages[0])
        notification = self._half_sent.pop(first, None)
        if notification and notification.leads(batch.messages):
            batch = structs.replace(batch, messages=notification.messages)
        else:
            notification = _Notification()
        service = AppriseUrl(self._destination.url.reveal(), notification.receipts)
        try:
            self._send_first_accepted(service, notification, self._forms(service, batch))
        except DeliveryError as error:
            if not notification.receipts.delivered:
                raise
            if not error.lasting:
                self._half_sent[first] = notification
                raise
            sent(len(notification.messages))  # one bad address must not hold up the others' alerts
            raise DeliveryError(f"only some recipients got a message: {error}") from None
        sent(len(notification.messages))
        if service.takes_uploads and len(notification.messages) == 1:
            self._upload(service, batch.messages[0].chart)

    def _send_first_accepted(
        self, service: AppriseUrl, notification: _Notification, forms: _Forms
    ) -> None:
        """Try each form in turn. If the last is refused too, the message stays in the outbox."""
        refusals = []
        for messages, rendered in forms:
            notification.messages = messages
            try:
                service.send(rendered)
            except DeliveryError as error:
                self._unclear_refusals = self._unclear_refusals + 1 if error.unclear else 0
                suspect = error.content or self._unclear_refusals > _UNCLEAR_TRIES
                if not suspect or notification.receipts.delivered:
                    raise
                refusals.append(error)
            else:
                self._unclear_refusals = 0
                if refusals:
                    self._warn("message refused, and sent in a simpler form", refusals[0])
                return
        raise refusals[0]

    def _forms(self, service: AppriseUrl, batch: Batch) -> _Forms:
        """Yield each way to send the batch, richest first, with the messages that it covers."""
        first = batch.messages[0]
        if len(batch.messages) > 1:
            with suppress(Exception):  # sent singly, the message at fault is found
                yield from _digests(service, batch)
        try:
            if service.takes_html:
                from watcher.delivery.mail import message_mail

                yield [first], message_mail(first, self._picture(first.chart))
        except Exception as error:
            self._warn("email not laid out", error)
        try:
            yield [first], plain(first, service.room)
        except Exception as error:
            self._warn("message not laid out", error)
        for rendered in stand_ins(first):
            yield [first], rendered

    def _upload(self, service: AppriseUrl, chart: Chart | None) -> None:
        try:
            if picture := self._picture(chart):
                service.upload(picture)
        except Exception as error:
            self._warn("chart not uploaded", error)

    def _picture(self, chart: Chart | None) -> bytes:
        if chart is None:
            return b""
        try:
            from watcher.present.charts.png import render_png

            return render_png(chart)
        except Exception as error:
            self._warn("chart not drawn", error)
            return b""

    def _warn(self, event: str, error: Exception) -> None:
        log.warning(event, destination=self._destination.name, error=str(from_exception(error)))


def _digests(service: AppriseUrl, batch: Batch) -> _Forms:
    made = digest(batch, service.room)
    covered = batch.messages[: made.covered]
    if len(covered) == 1:
        return
    if service.takes_html:
        from watcher.delivery.mail import digest_mail

        yield covered, digest_mail(made)
    yield covered, made.rendered
