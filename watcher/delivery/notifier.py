"""Delivery to an Apprise URL: one message or a digest, in the richest form that gets through."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import structlog

from watcher.delivery.apprise_url import AppriseUrl, Receipts
from watcher.delivery.digest import digest
from watcher.delivery.failure import DeliveryError, from_exception
from watcher.delivery.layout import RenderedMessage, identity, plain, stand_ins
from watcher.model.curve import Chart
from watcher.model.message import Message
from watcher.settings import Destination

_MOST_SENT_SINGLY = 5

_Forms = Iterator[tuple[Sequence[Message], RenderedMessage]]

log = structlog.get_logger()


class _Parcel:
    """The messages that one notification covers, and who has it."""

    def __init__(self) -> None:
        self.messages: Sequence[Message] = ()
        self.receipts = Receipts()

    def leads(self, waiting: Sequence[Message]) -> bool:
        return list(map(identity, self.messages)) == list(
            map(identity, waiting[: len(self.messages)])
        )


class Notifier:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._half_sent: _Parcel | None = None

    def due_in(self) -> None:
        return None

    def warm_up(self) -> None:
        service = AppriseUrl(self._destination.url.reveal())
        if service.takes_html:
            from watcher.delivery.mail import template

            template()
        if service.takes_html or service.takes_uploads:
            self._picture(Chart(metric="loss", points=[(0, 1.0), (1, 0.5)]))

    def send(self, waiting: Sequence[Message], sent: Callable[[int], None]) -> None:
        parcel, self._half_sent = self._half_sent, None
        if parcel and parcel.leads(waiting):
            waiting, as_digest = parcel.messages, len(parcel.messages) > 1
        else:
            parcel, as_digest = _Parcel(), len(waiting) > _MOST_SENT_SINGLY
        service = AppriseUrl(self._destination.url.reveal(), parcel.receipts)
        try:
            self._send_first_accepted(service, parcel, self._forms(service, waiting, as_digest))
        except DeliveryError as error:
            if not parcel.receipts.delivered:
                raise
            if not error.lasting:
                self._half_sent = parcel
                raise
            sent(len(parcel.messages))  # one bad address must not hold up the others' alerts
            raise DeliveryError(f"only some recipients got a message: {error}") from None
        sent(len(parcel.messages))
        if service.takes_uploads and len(parcel.messages) == 1:
            self._upload(service, waiting[0].chart)

    def _send_first_accepted(self, service: AppriseUrl, parcel: _Parcel, forms: _Forms) -> None:
        """If even the last form is refused, the fault is the destination's: the message stays."""
        refusals = []
        for messages, letter in forms:
            parcel.messages = messages
            try:
                service.send(letter)
            except DeliveryError as error:
                if not error.content or parcel.receipts.delivered:
                    raise
                refusals.append(error)
            else:
                if refusals:
                    self._warn("message refused, and sent in a simpler form", refusals[0])
                return
        raise refusals[0]

    def _forms(self, service: AppriseUrl, waiting: Sequence[Message], as_digest: bool) -> _Forms:
        """Richest first, each with the messages that it covers."""
        first = waiting[0]
        if as_digest:
            with suppress(Exception):  # sent singly, the message at fault is found
                yield from _digests(service, waiting)
        try:
            if service.takes_html:
                from watcher.delivery.mail import message_mail

                yield [first], message_mail(first, self._picture(first.chart))
        except Exception as error:
            self._warn("email not laid out", error)
        try:
            yield [first], plain(first)
        except Exception as error:
            self._warn("message not laid out", error)
        for letter in stand_ins(first):
            yield [first], letter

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
            from watcher.charts.png import render_png

            return render_png(chart)
        except Exception as error:
            self._warn("chart not drawn", error)
            return b""

    def _warn(self, event: str, error: Exception) -> None:
        log.warning(event, destination=self._destination.name, error=str(from_exception(error)))


def _digests(service: AppriseUrl, waiting: Sequence[Message]) -> _Forms:
    made = digest(waiting, service.room)
    covered = waiting[: len(made.entries)]
    if len(covered) == 1:
        return
    if service.takes_html:
        from watcher.delivery.mail import digest_mail

        yield covered, digest_mail(made, covered)
    yield covered, made.letter
