"""HTTP requests whose URL is a secret, and which end at the limit of their attempt."""

from typing import Any

from requests import Session
from requests.adapters import HTTPAdapter

from watcher.delivery.attempt import cut_at_limit
from watcher.delivery.failure import from_exception, mute_library_logs
from watcher.delivery.replies import refusal

_TIMEOUT = 10.0

mute_library_logs()


def call(method: str, url: str, payload: object = None, **options: Any) -> None:
    """Make one request, with any more options of `requests`.

    Raises DeliveryError unless the answer is a success.
    """
    try:
        with Session() as session:
            limit(session)
            response = session.request(
                method,
                url,
                json=payload,
                timeout=_TIMEOUT,
                stream=True,  # the body is of no interest
                allow_redirects=method == "GET",  # a redirected POST is a GET, and seems to work
                **options,
            )
            response.close()
    except Exception as error:
        raise from_exception(error) from None
    if response.status_code // 100 != 2:
        raise refusal(response)


def limit(session: Session) -> None:
    """Put the session's connections under the attempt's limit, unless it has its own adapters."""
    for prefix, adapter in list(session.adapters.items()):
        if type(adapter) is HTTPAdapter:
            session.mount(prefix, _LimitedAdapter())


class _LimitedAdapter(HTTPAdapter):
    def get_connection_with_tls_context(self, *arguments: Any, **options: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*arguments, **options)

        def new_connection(**settings: Any) -> Any:
            connection = type(pool).ConnectionCls(**settings)
            connect = connection.connect

            def connect_under_limit() -> None:
                connect()
                cut_at_limit(connection.sock)

            connection.connect = connect_under_limit
            return connection

        pool.ConnectionCls = new_connection
        return pool
