"""What a sender needs of a destination, whatever its kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from watcher.delivery.storms import Batch


class Channel(ABC):
    time_limit: float | None = None  # for an attempt, where the usual one is too short

    def due_in(self) -> float | None:
        """Return the seconds until `send` is to be called even if nothing waits."""
        return None

    def warm_up(self) -> None:  # noqa: B027 - most have nothing to load
        """Load what sending needs, so that the first alert does not wait for it."""

    @abstractmethod
    def send(self, batch: Batch, sent: Callable[[int], None]) -> None:
        """Deliver the first one or more, and call `sent` with their number as soon as they are.

        Raises DeliveryError; after `sent`, that tells of a recipient who was given up on.
        """
