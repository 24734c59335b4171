import io
import logging
import ssl

import pytest
import trustme
from apprise import URLBase

from tests.support.outbox import Delivery
from tests.support.servers import HttpRecorder


@pytest.fixture
def post(tmp_path):
    post = Delivery(tmp_path / "state")
    yield post
    post.close()


@pytest.fixture(autouse=True)
def _plugins_do_not_pace_their_requests(monkeypatch):
    monkeypatch.setattr(URLBase, "throttle", lambda *_, **__: None)


@pytest.fixture
def web():
    with HttpRecorder() as server:
        yield server


@pytest.fixture
def secure_web(tmp_path, monkeypatch):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    with HttpRecorder(tls=context) as server:
        yield server


@pytest.fixture
def output(capfd, caplog):
    """Returns all that reached the root logger, stdout and stderr.

    `caplog.text` will not do: pytest also listens on loggers that do not propagate.
    """
    caplog.set_level(logging.DEBUG)
    handler = logging.StreamHandler(io.StringIO())
    logging.root.addHandler(handler)
    yield lambda: handler.stream.getvalue() + "".join(capfd.readouterr())
    logging.root.removeHandler(handler)


@pytest.fixture
def quick_retries(post):
    post.retime(first_delay=0.01, longest_delay=0.03)
