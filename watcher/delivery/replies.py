"""What a service's HTTP reply says, in its status, headers and body."""

import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from requests import Response

from watcher.delivery.failure import DeliveryError, from_status

_LONGEST_RETRY_AFTER = 3600.0
# These refuse inside an HTTP 200. By plugin: the field, and the codes for "busy" or "too fast".
_REFUSALS_IN_THE_BODY = {
    "NotifyDingTalk": ("errcode", (-1, 130101, 410100)),
    "NotifyWeComBot": ("errcode", (-1, 45009, 45033)),
    "NotifyFeishu": ("code", (9499, 11232, 11233)),
    "NotifyLark": ("code", (9499, 11232, 11233)),
}


def refusal_in_body(reply: Response, plugin: str) -> DeliveryError | None:
    if plugin not in _REFUSALS_IN_THE_BODY:
        return None
    field, passing = _REFUSALS_IN_THE_BODY[plugin]
    code = _json(reply).get(field)
    if not code or not re.fullmatch(r"-?\d{1,10}", str(code)):
        return None
    error = DeliveryError(f"the service answered {field} {code}", unclear=int(code) not in passing)
    error.retry_after = retry_after(reply)
    return error


def refusal(reply: Response, slack_url: str = "") -> DeliveryError:
    """Turn a reply into an error. Slack's name for it is quoted, unless `slack_url` holds it."""
    name = str(_json(reply).get("error") or reply.text) if slack_url else ""
    is_a_name = re.fullmatch("[a-z_]{1,60}", name) and name not in slack_url
    error = from_status(reply.status_code, name if is_a_name else "")
    error.retry_after = retry_after(reply)
    error.revoked = bool(is_a_name) and error.lasting and not error.content
    return error


def retry_after(reply: Response) -> float:
    """Return the wait that the server asks for, in a header of seconds or a date."""
    asked, seconds = reply.headers.get("Retry-After", "").strip(), 0.0
    if re.fullmatch(r"\d+(\.\d+)?", asked):
        seconds = float(asked)
    else:
        with suppress(ValueError, OverflowError):
            seconds = parsedate_to_datetime(asked).timestamp() - time.time()
    return min(max(seconds, 0.0), _LONGEST_RETRY_AFTER)


def _json(reply: Response) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(body := reply.json(), dict):
            return body
    return {}
