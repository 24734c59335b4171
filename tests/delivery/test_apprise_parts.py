"""The parts of Apprise that watcher/delivery/apprise_url.py uses, and that Apprise may change.

Before you widen the version range in pyproject.toml, all of tests/delivery must pass on it.
"""

import inspect

import pytest
from apprise import Apprise

SLACK, MAIL = "slack://T0/B0/x", "mailto://127.0.0.1?from=a@example.test&to=b@example.test"
PAGERDUTY, OPSGENIE = "pagerduty://key@key", "opsgenie://key"
CHANGED = "Apprise has changed a part that watcher/delivery/apprise_url.py relies on"


@pytest.mark.parametrize(
    ("url", "method", "parameters"),
    [
        (SLACK, "_send", ["url", "payload"]),
        (SLACK, "is_delivered", ["key"]),
        (SLACK, "mark_delivered", ["key"]),
        (SLACK, "remember", ["key", "value"]),
        (SLACK, "recall", ["key", "default"]),
    ],
)
def test_a_method_still_takes_what_we_pass(url, method, parameters):
    found = getattr(Apprise.instantiate(url), method, None)
    assert found, f"{CHANGED}: {method} is gone"
    assert list(inspect.signature(found).parameters)[: len(parameters)] == parameters, CHANGED


@pytest.mark.parametrize(
    ("url", "attributes"),
    [
        (SLACK, ["mode", "channels", "include_footer", "include_image", "request_rate_per_sec"]),
        (MAIL, ["inline", "headers", "smtp_host", "invalid_targets", "socket_read_timeout"]),
        (PAGERDUTY, ["action", "dedup"]),
        (OPSGENIE, ["action", "alias", "apikey", "priority", "region_name"]),
        ("jira://key", ["action", "alias", "apikey", "priority", "region_name"]),
        (MAIL, ["password", "secure_mode"]),
    ],
)
def test_the_attributes_that_we_set_or_read_exist(url, attributes):
    plugin = Apprise.instantiate(url)
    assert [name for name in attributes if not hasattr(plugin, name)] == [], CHANGED
