"""What a sender needs of a destination, whatever its kind."""

from collections.abc import Callable, Sequence
from typing import Protocol

from watcher.model.message import Message
from watcher.settings import Destination

Firing = Callable[[str], list[Message]]


class Channel(Protocol):
    def due_in(self) -> float | None:
        """Seconds until `send` is to be called even if nothing waits."""

    def warm_up(self) -> None:
        """Load what sending needs, so that the first alert does not wait for it."""

    def send(self, waiting: Sequence[Message], sent: Callable[[int], None]) -> None:
        """Deliver the oldest one or more, and call `sent` with their number as soon as they are.

        Raises DeliveryError; after `sent`, that tells of a recipient who was given up on.
        """


def open_channel(destination: Destination, firing: Firing) -> Channel:
    if destination.alertmanager:
        from watcher.delivery.alertmanager import Alertmanager

        return Alertmanager(destination.url, lambda: firing(destination.name))
    from watcher.delivery.notifier import Notifier

    return Notifier(destination)
