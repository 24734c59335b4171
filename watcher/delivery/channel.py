"""What a sender needs of a destination, whatever its kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from watcher.delivery.storms import Batch
from watcher.model.message import Message
from watcher.settings import Destination

Firing = Callable[[str], list[Message]]


class Channel(ABC):
    keeps_state = False  # it holds each alert by a key, so it gets no digest and nothing is held
    time_limit: float | None = None  # for an attempt, where the usual one is too short

    def due_in(self) -> float | None:
        """Seconds until `send` is to be called even if nothing waits."""
        return None

    def warm_up(self) -> None:  # noqa: B027 - most have nothing to load
        """Load what sending needs, so that the first alert does not wait for it."""

    @abstractmethod
    def send(self, batch: Batch, sent: Callable[[int], None]) -> None:
        """Deliver the first one or more, and call `sent` with their number as soon as they are.

        Raises DeliveryError; after `sent`, that tells of a recipient who was given up on.
        """


def open_channel(destination: Destination, firing: Firing) -> Channel:
    """Raises DeliveryError for a URL that cannot be used."""
    if destination.alertmanager:
        from watcher.delivery.alertmanager import Alertmanager

        return Alertmanager(destination.url, lambda: firing(destination.name))
    from watcher.delivery.apprise_url import AppriseUrl
    from watcher.delivery.notifier import Notifier
    from watcher.delivery.pager import Pager

    service = AppriseUrl(destination.url.reveal())
    return Pager(destination) if destination.is_pager else Notifier(destination, service)
