"""Delivery to an Apprise URL: one message or a digest, in the richest form that gets through."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import structlog

from watcher.delivery.digest import digest
from watcher.delivery.failure import DeliveryError, from_exception
from watcher.delivery.layout import Letter, plain, stand_ins
from watcher.delivery.service import Receipts, Service
from watcher.model.curve import Chart
from watcher.model.message import Message
from watcher.settings import Destination

_MOST_SENT_SINGLY = 5
_TRIES_FOR_THE_REST = 3  # once some recipients have it; the others must not hold up their alerts

log = structlog.get_logger()


class Notifier:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._receipts = Receipts()
        self._batch = 0  # how many messages the receipts are for
        self._partial_tries = 0

    def due_in(self) -> None:
        return None

    def warm_up(self) -> None:
        service = Service(self._destination.url.reveal())
        if service.takes_html:
            from watcher.delivery.mail import template

            template()
        if service.takes_html or service.takes_uploads:
            self._picture(Chart(metric="loss", points=[(0, 1.0), (1, 0.5)]))

    def send(self, waiting: Sequence[Message], sent: Callable[[int], None]) -> None:
        if self._receipts.delivered:
            waiting = waiting[: self._batch]
        else:
            self._start_afresh()
        service = Service(self._destination.url.reveal(), self._receipts)
        try:
            self._send_first_accepted(service, waiting)
        except DeliveryError as error:
            self._partial_tries += bool(self._receipts.delivered)
            if self._partial_tries < _TRIES_FOR_THE_REST:
                raise
            sent(self._batch)
            self._start_afresh()
            raise DeliveryError(f"only some recipients got a message: {error}") from None
        count = self._batch
        self._start_afresh()
        sent(count)
        if count == 1 and service.takes_uploads and (picture := self._picture(waiting[0].chart)):
            try:
                service.upload(picture)
            except DeliveryError as error:
                self._warn("chart not uploaded", error)

    def _send_first_accepted(self, service: Service, waiting: Sequence[Message]) -> None:
        """If even the last form is refused, the fault is the destination's: the message stays."""
        refusals = []
        for self._batch, letter in self._forms(service, waiting):  # noqa: B020
            try:
                service.send(letter)
            except DeliveryError as error:
                if not error.content or self._receipts.delivered:
                    raise
                refusals.append(error)
            else:
                if refusals:
                    self._warn("message refused, and sent in a simpler form", refusals[0])
                return
        raise refusals[0]

    def _forms(self, service: Service, waiting: Sequence[Message]) -> Iterator[tuple[int, Letter]]:
        """Richest first, each with the number of messages that it covers."""
        first = waiting[0]
        if len(waiting) > _MOST_SENT_SINGLY or len(waiting) == self._batch > 1:
            with suppress(Exception):  # sent singly, the message at fault is found
                yield from self._digests(service, waiting)
        try:
            if service.takes_html:
                from watcher.delivery.mail import message_mail

                yield 1, message_mail(first, self._picture(first.chart))
        except Exception as error:
            self._warn("email not laid out", error)
        try:
            yield 1, plain(first)
        except Exception as error:
            self._warn("message not laid out", error)
        for letter in stand_ins(first):
            yield 1, letter

    def _digests(self, service: Service, waiting: Sequence[Message]) -> list[tuple[int, Letter]]:
        made = digest(waiting, service.room)
        count = len(made.entries)
        if count == 1:
            return []
        if not service.takes_html:
            return [(count, made.letter)]
        from watcher.delivery.mail import digest_mail

        return [(count, digest_mail(made, waiting)), (count, made.letter)]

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
