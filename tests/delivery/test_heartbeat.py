from contextlib import contextmanager

from structlog.testing import capture_logs

from tests.support.waiting import wait_for
from watcher.delivery.heartbeat import Pinger
from watcher.delivery.timing import Timing
from watcher.model.secret import Secret
from watcher.settings import Heartbeat


@contextmanager
def pinging(web, every, healthy):
    pinger = Pinger(
        Heartbeat(url=Secret(web.url + "/hunter2"), every=every), healthy, Timing(first_delay=0.01)
    )
    pinger.start()
    try:
        yield
    finally:
        pinger.stop()


def test_pings_only_while_healthy(web):
    answers = [False, False, True, True, False, True] + [False] * 10_000
    with pinging(web, 0.01, lambda: answers.pop(0)):
        wait_for(lambda: len(answers) < 9_995)
    assert [(each.method, each.path) for each in web.requests] == [("GET", "/hunter2")] * 3


def test_the_first_ping_does_not_wait_for_the_period_even_after_an_error(web):
    answers = [lambda: 1 / 0, lambda: True]
    with pinging(web, 3600, lambda: answers.pop(0)()):
        wait_for(lambda: web.requests)


def test_a_failed_ping_is_retried_and_logged_once_without_the_url(web, output):
    web.refuse = lambda request: len(web.requests) < 3 and (503, "")
    with capture_logs() as logs, pinging(web, 3600, lambda: True):
        wait_for(lambda: len(web.requests) == 3)
    errors = [each["error"] for each in logs if each["event"] == "heartbeat failed"]
    assert errors == ["HTTP 503 Service Unavailable"]
    assert "hunter2" not in output() + str(logs)
