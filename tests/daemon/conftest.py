import pytest
from watchdog.observers.inotify_c import InotifyFD


@pytest.fixture
def no_events(monkeypatch):
    """As on shared storage, which accepts a watch and then sends nothing."""
    monkeypatch.setattr(InotifyFD, "handle_event", lambda *_: None)
