import socket
import threading
import time

import pytest

from tests.support.daemon import titles
from tests.support.outbox import alert
from tests.support.servers import MailServer
from tests.support.waiting import wait_for
from watcher.delivery.failure import DeliveryError
from watcher.delivery.timing import Backoff


def test_an_outage_loses_nothing_and_keeps_the_order(post, mail, quick_retries):
    mail.down()
    post.start(team=mail.url)
    post.put(alert("a"), alert("b"), alert("c"))
    assert post.wait_for_error() == "connection refused"
    assert post.health().waiting == 3
    mail.up()
    post.wait_until_empty()
    assert titles(mail) == ["a: non_finite", "b: non_finite", "c: non_finite"]
    assert post.health().error is None


def test_a_new_start_does_not_wait_out_the_backoff(post, slack):
    post.retime(first_delay=3600, longest_delay=3600)
    slack.down()
    post.put(alert())
    old = post.start(team=slack.url)
    post.wait_for_error()
    old.stop(60)
    slack.up()
    post.start(team=slack.url)
    wait_for(lambda: slack.messages)


def delays_after(error, count):
    backoff = Backoff()
    return [backoff.after(error) for _ in range(count)]


def test_a_lasting_refusal_is_tried_less_and_less_but_never_given_up():
    delays = delays_after(DeliveryError("no", lasting=True), 20)
    assert delays[0] <= 1.25
    assert all(675 <= delay <= 1125 for delay in delays[5:])


def test_backoff_starts_near_a_second_and_levels_off_near_a_minute():
    delays = delays_after(DeliveryError("busy"), 2000)
    assert 0.75 <= delays[0] <= 1.25
    assert all(45 <= delay <= 75 for delay in delays[6:])
    assert len(set(delays)) > 1000


def test_hanging_and_dead_destinations_delay_no_other(post, slack, mail):
    slack.hang()
    with MailServer() as dead:
        dead.down()
        post.start(hanging=slack.url + "?rto=600", dead=dead.url, team=mail.url)
        post.put(alert(), to="hanging")
        post.put(alert(), to="dead")
        wait_for(lambda: slack.held)
        post.put(alert())
        wait_for(lambda: mail.messages)
        assert post.health("hanging").error is None  # its first attempt is still in flight
    slack.down()


def test_a_reload_does_not_repeat_the_message_in_flight(post, slack):
    slack.hang()
    post.put(alert("a"))
    old = post.start(team=slack.url + "?rto=600")
    wait_for(lambda: slack.held)
    old.stop(0)
    post.start(team=slack.url)
    post.put(alert("b"))
    time.sleep(0.1)  # room for the mistake
    slack.up()
    post.wait_until_empty()
    assert titles(slack) == ["a: non_finite", "b: non_finite"]


@pytest.mark.parametrize(("scheme", "server"), [("json", "web"), ("jsons", "secure_web")])
def test_a_reply_that_drips_leaves_no_thread_and_no_socket(
    post, request, quick_retries, scheme, server
):
    post.retime(attempt_limit=0.2)
    server = request.getfixturevalue(server)
    server.dripping = True
    post.put(alert())
    senders = post.start(team=f"{scheme}://127.0.0.1:{server.port}/hook")
    assert post.wait_for_error() == "no answer in 0.2 s"
    wait_for(lambda: len(server.requests) >= 2)
    senders.stop(60)
    wait_for(lambda: server.hung_up == len(server.requests))
    wait_for(lambda: "delivery attempt" not in [each.name for each in threading.enumerate()])
    assert post.health().waiting == 1


def test_sending_leaves_the_socket_module_alone(post, slack):
    post.deliver(slack.url, alert())
    assert "connect" not in vars(socket.socket)


class Watched:
    """The real outbox, counting reads; while `full`, writes fail."""

    def __init__(self, store, full=False):
        self.store, self.full, self.reads = store, full, 0

    def waiting(self, *args):
        self.reads += 1
        return self.store.waiting(*args)

    def mark_sent(self, *args):
        if self.full:
            raise OSError(28, "No space left on device")
        self.store.mark_sent(*args)


def test_an_outbox_that_cannot_be_written_causes_no_flood(post, slack):
    outbox = Watched(post.store, full=True)
    post.start(outbox, team=slack.url)
    post.put(alert("a"), alert("b"))
    wait_for(lambda: len(slack.messages) >= 2)
    outbox.full = False
    post.put(alert("c"))
    post.wait_until_empty()
    assert titles(slack) == ["a: non_finite", "b: non_finite", "c: non_finite"]


def test_idle_senders_do_not_poll(post, slack, web):
    outbox = Watched(post.store)
    post.start(outbox, team=slack.url, alertmanager=web.url)
    wait_for(lambda: outbox.reads >= 2)
    time.sleep(0.1)
    assert outbox.reads == 2
    assert not web.requests


@pytest.mark.parametrize("url", ["slak://T0/B0/hunter2", "slack://T0/B0/hunter2!"])
def test_an_unusable_url_is_a_failure_like_any_other(post, url):
    post.put(alert())
    post.start(team=url)
    assert "hunter2" not in post.wait_for_error()
    assert post.health().waiting == 1
