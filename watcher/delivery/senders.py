"""Threads that empty the outbox, one for each destination."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from weakref import WeakKeyDictionary

import structlog

from watcher.delivery.attempt import attempt
from watcher.delivery.channel import Channel
from watcher.delivery.failure import DeliveryError, from_exception
from watcher.delivery.storms import Batch, Queued, Storms, rarest_first
from watcher.delivery.timing import USUAL, Backoff, Timing
from watcher.model.message import DestinationKind, Message, Outbox
from watcher.settings import Destination

_MOST_READ = 50_000  # all that waits, in effect: a lone alert may be behind a storm

Firing = Callable[[str], list[Message]]  # the open incidents that a destination has been told of

log = structlog.get_logger()


class Senders:
    def __init__(
        self,
        destinations: Sequence[Destination],
        outbox: Outbox,
        firing: Firing,
        timing: Timing = USUAL,
    ) -> None:
        self._senders = [_Sender(each, outbox, firing, timing) for each in destinations]

    def start(self) -> None:
        for sender in self._senders:
            sender.start()

    def wake(self) -> None:
        """Tell the senders that new messages wait. Never blocks."""
        for sender in self._senders:
            sender.woken.set()

    def flush(self) -> None:
        """Hold nothing back from now on, since the process is about to end. Never blocks."""
        for sender in self._senders:
            sender.flushing = True
        self.wake()

    def stop(self, timeout: float) -> None:
        """Start no new attempt, and wait this long for those in flight. The rest stays queued."""
        deadline = time.monotonic() + timeout
        for sender in self._senders:
            sender.stopping.set()
            sender.woken.set()
        for sender in self._senders:
            if sender.is_alive():
                sender.join(max(0.0, deadline - time.monotonic()))


def send_once(destination: Destination, message: Message) -> DeliveryError | None:
    """Make one attempt that bypasses the outbox, and return what went wrong."""
    channel = _open_channel(destination, lambda _: [], USUAL)
    limit = channel.time_limit or USUAL.attempt_limit
    return attempt(lambda: channel.send(Batch([message]), sent=lambda _: None), limit)


def _open_channel(destination: Destination, firing: Firing, timing: Timing) -> Channel:
    """Make a destination's channel. The imports are slow, so only those in use are made."""
    if destination.kind is DestinationKind.ALERTMANAGER:
        from watcher.delivery.alertmanager import Alertmanager

        period = timing.alertmanager_period
        return Alertmanager(destination.url, lambda: firing(destination.name), period)
    if destination.kind is DestinationKind.PAGER:
        from watcher.delivery.pager import Pager

        return Pager(destination)
    from watcher.delivery.notifier import Notifier

    return Notifier(destination)


class _DestinationState:
    """What outlives a reload, so that a new sender does not repeat the old one's last message."""

    def __init__(self, timing: Timing) -> None:
        self.turn = threading.Lock()
        self.unmarked: set[int] = set()  # sent, but the outbox could not note it
        self.storms = Storms(timing)
        self.notifiers: dict[Destination, Channel] = {}  # each knows who has a half-sent message


_states: WeakKeyDictionary[Outbox, dict[str, _DestinationState]] = WeakKeyDictionary()


class _Sender(threading.Thread):
    def __init__(
        self, destination: Destination, outbox: Outbox, firing: Firing, timing: Timing
    ) -> None:
        super().__init__(name=f"sender {destination.name}", daemon=True)
        self.woken = threading.Event()
        self.stopping = threading.Event()
        self.flushing = False
        self._destination = destination
        self._outbox = outbox
        self._firing = firing
        self._timing = timing
        self._gets_digests = destination.kind is DestinationKind.PEOPLE
        self._state = _states.setdefault(outbox, {}).setdefault(
            destination.name, _DestinationState(timing)
        )
        self._channel: Channel | None = None
        self._progressed = False
        self._held_for: float | None = None

    def run(self) -> None:
        with suppress(Exception):  # the first attempt meets the same error, and reports it
            self._open().warm_up()
        delays, last_error = Backoff(self._timing), ""
        while True:
            self.woken.clear()
            with self._state.turn:
                if self.stopping.is_set():
                    return
                error = self._deliver()
            self._report(error, last_error)
            last_error = "" if self._progressed else str(error or "")
            if error and not self._progressed:
                self.stopping.wait(delays.after(error))
                continue
            delays = Backoff(self._timing)
            if not self._progressed:
                self.woken.wait(self._pause())

    def _open(self) -> Channel:
        if self._channel is None:
            destination, notifiers = self._destination, self._state.notifiers
            self._channel = notifiers.get(destination) or _open_channel(
                destination, self._firing, self._timing
            )
            if self._gets_digests:
                notifiers[destination] = self._channel
        return self._channel

    def _pause(self) -> float | None:
        pauses = [
            self._timing.longest_delay if self._state.unmarked else None,
            self._channel.due_in() if self._channel else None,
            self._held_for,
        ]
        return min((pause for pause in pauses if pause is not None), default=None)

    def _deliver(self) -> DeliveryError | None:
        self._progressed = False
        try:
            channel = self._open()
            ids, batch = self._next(self._unsent())
        except Exception as error:
            return DeliveryError(f"watcher could not start an attempt: {from_exception(error)}")
        if not ids and channel.due_in() != 0:
            return None

        def sent(count: int) -> None:
            self._progressed = count > 0
            self._state.unmarked.update(ids[:count])
            if self._gets_digests:
                self._state.storms.note_sent(batch.messages[:count], ids[count:], time.monotonic())
            self._mark()
            for message in batch.messages[:count]:
                log.info("sent", destination=self._destination.name, title=message.title)

        return attempt(
            lambda: channel.send(batch, sent), channel.time_limit or self._timing.attempt_limit
        )

    def _next(self, waiting: list[Queued]) -> tuple[list[int], Batch]:
        if not self._gets_digests:
            waiting = rarest_first(waiting)
            return [id_ for id_, _ in waiting], Batch([message for _, message in waiting])
        storms, now = self._state.storms, time.monotonic()
        ids, batch = storms.plan(waiting, now, flush=self.flushing)
        self._held_for = None if ids else storms.due_in(waiting, now)
        return ids, batch

    def _unsent(self) -> list[Queued]:
        if self._state.unmarked:
            self._mark()
        unmarked = set(self._state.unmarked)
        waiting = self._outbox.waiting(self._destination.name, _MOST_READ)
        return [(id_, message) for id_, message in waiting if id_ not in unmarked]

    def _mark(self) -> None:
        ids = list(self._state.unmarked)
        with suppress(Exception):  # a full disk, which the daemon reports; tried again later
            self._outbox.mark_sent(self._destination.name, ids, time.time())
            self._state.unmarked.difference_update(ids)

    def _report(self, error: DeliveryError | None, last_error: str) -> None:
        """Record and log the outcome. Neither a full disk nor a closed terminal may raise."""
        name = self._destination.name
        with suppress(Exception):
            if error and self._progressed:
                self._outbox.mark_skipped(name, str(error))
            elif error:
                self._outbox.mark_failed(name, str(error), time.time())
        with suppress(Exception):
            if error and str(error) != last_error:
                log.warning("delivery failed", destination=name, error=str(error))
            elif last_error and not error:
                log.info("delivery works again", destination=name)
