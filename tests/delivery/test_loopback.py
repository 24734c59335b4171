"""The guard that these tests rely on. Audit events are raised by hand, so no packet is sent."""

import socket
import sys

import pytest
from apprise.plugins.slack import NotifySlack


def test_look_ups_and_connections_beyond_loopback_are_refused():
    with pytest.raises(PermissionError):
        sys.audit("socket.getaddrinfo", "host.invalid", 443, 0, 0, 0)
    with socket.socket() as unused, pytest.raises(PermissionError):
        sys.audit("socket.connect", unused, ("192.0.2.1", 443))


def test_slack_is_on_loopback_without_the_fixture():
    assert NotifySlack.webhook_url.startswith("http://127.0.0.1:")
    assert NotifySlack.api_url.startswith("http://127.0.0.1:")
