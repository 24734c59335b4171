"""Checking a destination's URL without sending anything."""

from watcher.delivery.failure import DeliveryError


def url_problem(url: str) -> str | None:
    """Why Apprise cannot use this URL, in words that quote none of it."""
    from watcher.delivery.service import Service

    try:
        Service(url)
    except DeliveryError as error:
        return str(error)
    return None
