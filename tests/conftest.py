import pytest

from tests.support.loopback import confine, point_slack_at
from tests.support.servers import MailServer, SlackServer

confine()


@pytest.fixture
def mail():
    with MailServer() as server:
        yield server


@pytest.fixture
def slack(monkeypatch):
    """Also reached by a child process that is started through `tests.support.loopback`."""
    with SlackServer() as server:
        point_slack_at(server.port)
        monkeypatch.setenv("TEST_SLACK_PORT", str(server.port))
        yield server
        point_slack_at(None)
