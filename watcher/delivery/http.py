"""One HTTP request whose URL is a secret."""

import requests

from watcher.delivery.failure import from_exception, mute_library_logs
from watcher.delivery.replies import refusal

_TIMEOUT = 10.0

mute_library_logs()


def call(method: str, url: str, payload: object = None) -> None:
    """Raises DeliveryError unless the answer is a success."""
    try:
        with requests.request(
            method,
            url,
            json=payload,
            timeout=_TIMEOUT,
            stream=True,  # the body is of no interest
            allow_redirects=method == "GET",  # a redirected POST becomes a GET, and seems to work
        ) as response:
            pass
    except Exception as error:
        raise from_exception(error) from None
    if response.status_code // 100 != 2:
        raise refusal(response)
