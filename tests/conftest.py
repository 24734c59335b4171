import os
import shutil
import signal

import pytest
import structlog

from tests.support.loopback import confine, point_slack_at
from tests.support.servers import MailServer, SlackServer

confine()

# The tests start watcher hundreds of times, and an installed one has its bytecode.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# A background job or `nohup` ignores these, and so would the processes that the tests signal.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
for ignored in (signal.SIGHUP, signal.SIGQUIT):
    if signal.getsignal(ignored) is signal.SIG_IGN:
        signal.signal(ignored, lambda *_: None)


def _move_home(monkeypatch, home):
    for name in list(os.environ):
        if name.startswith(("XDG_", "WATCHER_")) or name == "STATE_DIRECTORY":
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home))


@pytest.fixture(autouse=True, scope="session")
def _shared_fixtures_have_an_empty_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        _move_home(monkeypatch, tmp_path_factory.mktemp("home"))
        yield


@pytest.fixture(autouse=True)
def _each_test_has_an_empty_home(tmp_path_factory, monkeypatch):
    """No test reads the user's own state or config, or that of another test."""
    home = tmp_path_factory.mktemp("home")
    _move_home(monkeypatch, home)
    yield
    shutil.rmtree(home, ignore_errors=True)  # a late sender ends when its messages are gone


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


class _Descriptor:
    def write(self, text):
        os.write(1, text.encode(errors="backslashreplace"))

    def flush(self):
        pass


@pytest.fixture(autouse=True)
def _log_past_pytests_streams():
    """CPython 3.11 crashes if pytest replaces `sys.stdout` while a sender's thread prints."""
    structlog.configure(logger_factory=structlog.WriteLoggerFactory(_Descriptor()))
