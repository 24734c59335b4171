"""Threads that empty the outbox, one for each destination."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress

import structlog

from watcher.delivery.attempt import LONGEST_DELAY, attempt, backoff
from watcher.delivery.channel import Channel, Firing, open_channel
from watcher.delivery.failure import DeliveryError, from_exception
from watcher.delivery.layout import identity
from watcher.model.message import Message, Outbox
from watcher.settings import Destination

_BATCH = 500

log = structlog.get_logger()


class Senders:
    def __init__(self, destinations: Sequence[Destination], outbox: Outbox, firing: Firing) -> None:
        self._senders = [_Sender(destination, outbox, firing) for destination in destinations]

    def start(self) -> None:
        for sender in self._senders:
            sender.start()

    def wake(self) -> None:
        """There is new mail. Never blocks."""
        for sender in self._senders:
            sender.woken.set()

    def stop(self, timeout: float) -> None:
        """Start no new attempt, and wait this long for those in flight. The rest stays queued."""
        deadline = time.monotonic() + timeout
        for sender in self._senders:
            sender.stopping.set()
            sender.woken.set()
        for sender in self._senders:
            if sender.is_alive():
                sender.join(max(0.0, deadline - time.monotonic()))


class _Lane:
    """What outlives a reload, so that a new sender does not repeat the old one's last message."""

    def __init__(self) -> None:
        self.turn = threading.Lock()
        self.unmarked: dict[int, tuple[float, str]] = {}  # sent, but the outbox could not note it


_lanes: dict[str, _Lane] = {}


class _Sender(threading.Thread):
    def __init__(self, destination: Destination, outbox: Outbox, firing: Firing) -> None:
        super().__init__(name=f"sender {destination.name}", daemon=True)
        self.woken = threading.Event()
        self.stopping = threading.Event()
        self._destination = destination
        self._outbox = outbox
        self._firing = firing
        self._lane = _lanes.setdefault(destination.name, _Lane())
        self._channel: Channel | None = None
        self._progressed = False

    def run(self) -> None:
        with suppress(Exception):  # the first attempt meets the same error, and reports it
            self._open().warm_up()
        delays, last_error = backoff(), ""
        while True:
            self.woken.clear()
            with self._lane.turn:
                if self.stopping.is_set():
                    return
                error = self._deliver()
            self._report(error, last_error)
            last_error = "" if self._progressed else str(error or "")
            if error and not self._progressed:
                self.stopping.wait(next(delays))
                continue
            delays = backoff()
            if not self._progressed:
                self.woken.wait(self._pause())

    def _open(self) -> Channel:
        self._channel = self._channel or open_channel(self._destination, self._firing)
        return self._channel

    def _pause(self) -> float | None:
        if self._lane.unmarked:
            return LONGEST_DELAY
        return self._channel.due_in() if self._channel else None

    def _deliver(self) -> DeliveryError | None:
        self._progressed = False
        try:
            channel, waiting = self._open(), self._unsent()
        except Exception as error:
            return DeliveryError(f"watcher could not start an attempt: {from_exception(error)}")
        if not waiting and channel.due_in() != 0:
            return None

        def sent(count: int) -> None:
            self._progressed = count > 0
            self._lane.unmarked |= {id_: identity(message) for id_, message in waiting[:count]}
            self._mark()
            for _, message in waiting[:count]:
                log.info("sent", destination=self._destination.name, title=message.title)

        return attempt(lambda: channel.send([message for _, message in waiting], sent))

    def _unsent(self) -> list[tuple[int, Message]]:
        if self._lane.unmarked:
            self._mark()
        unmarked = dict(self._lane.unmarked)
        waiting = self._outbox.waiting(self._destination.name, _BATCH + len(unmarked))
        return [(id_, each) for id_, each in waiting if unmarked.get(id_) != identity(each)]

    def _mark(self) -> None:
        """Ids are checked first: an attempt that ends late may find its id given out again."""
        name, unmarked = self._destination.name, dict(self._lane.unmarked)
        with suppress(Exception):  # a full disk, which the daemon reports; tried again later
            oldest = self._outbox.waiting(name, len(unmarked))
            ids = [id_ for id_, each in oldest if unmarked.get(id_) == identity(each)]
            self._outbox.mark_sent(name, ids, time.time())
            for id_ in unmarked:
                self._lane.unmarked.pop(id_, None)

    def _report(self, error: DeliveryError | None, last_error: str) -> None:
        """Neither a full disk nor a closed terminal may end this thread."""
        name = self._destination.name
        with suppress(Exception):
            if error:
                self._outbox.mark_failed(name, str(error), time.time())
        with suppress(Exception):
            if error and str(error) != last_error:
                log.warning("delivery failed", destination=name, error=str(error))
            elif last_error and not error:
                log.info("delivery works again", destination=name)
