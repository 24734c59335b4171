import json
import time
from email.utils import formatdate

import pytest
from requests import Response

from tests.support.outbox import CHART, alert
from tests.support.waiting import wait_for
from watcher.delivery.replies import retry_after
from watcher.model.incident import Severity
from watcher.model.message import Kind

HOSTILE = "<!channel> <@U1> *a*_b_ & <b>"


@pytest.mark.parametrize("form", ["url", "bot_url", "as_slack_shows_it"])
def test_a_message_holds_everything(post, slack, form):
    slack.as_slack_shows_it = "https://hooks.slack.com/services/T000/B000/hookSecret123"
    post.deliver(getattr(slack, form), alert(chart=CHART))
    (message,) = slack.messages
    assert message.title == message.raw["attachments"][0]["fallback"] == "llama: non_finite"
    assert message.text.splitlines() == [
        "The loss is NaN; it was about 1.2.",
        'Resume with: resume_from_checkpoint="/runs/llama/checkpoint-150"',
        "Try: Lower the learning rate.",
        "loss █▅▃▂▁ 2.6 to 1.2",
        "Run: /runs/llama",
        "Host: node-7",
    ]
    assert "apprise" not in json.dumps(message.raw).lower()
    assert [b"\x89PNG" in upload for upload in slack.uploads] == [True] * (form == "bot_url")


@pytest.mark.parametrize("option", ["", "?format=markdown", "?format=html", "?format=text"])
def test_names_stay_text(post, slack, option):
    post.deliver(slack.url + option, alert(HOSTILE))
    (message,) = slack.messages
    assert HOSTILE in message.title
    assert HOSTILE in message.text
    assert "<" not in json.dumps(message.raw)
    assert message.raw["mrkdwn"] is False


@pytest.mark.parametrize(
    "url", ["slack://T0/B0/x?blocks=yes&format=markdown", "https://hooks.slack.com/triggers/T0/1/x"]
)
def test_names_stay_text_in_blocks_and_workflows(post, slack, url):
    post.deliver(url, alert(HOSTILE))
    sent = json.dumps(slack.messages[0].raw)
    assert "&lt;!channel&gt;" in sent
    assert "<" not in sent


@pytest.mark.parametrize("step", ["getUploadURLExternal", "/upload", "completeUploadExternal"])
def test_a_failed_upload_neither_costs_nor_repeats_the_message(post, slack, step):
    slack.refuse = lambda request: step in request.path and (500, "no")
    post.deliver(slack.bot_url, alert("a", chart=CHART), alert("b"))
    assert any(step in request.path for request in slack.requests)
    assert [message.title for message in slack.messages] == ["a: non_finite", "b: non_finite"]
    assert post.health().error is None


@pytest.mark.parametrize(
    ("form", "reply", "expected"),
    [
        ("url", (404, "no_service"), "HTTP 404 Not Found (no_service)"),
        ("url", (429, "rate_limited"), "HTTP 429 Too Many Requests (rate_limited)"),
        ("url", (500, "for /T000/B000/hookSecret123"), "HTTP 500 Internal Server Error"),
        ("url", (200, "<html>Log in</html>"), "the reply was not a success"),
        ("bot_url", (200, {"ok": False, "error": "invalid_auth"}), "Slack answered invalid_auth"),
        ("bot_url", (200, {"ok": False, "error": "no", "id": "OK"}), "Slack answered no"),
        ("bot_url", (200, "OK"), "the reply was not a success"),
    ],
)
def test_a_failure_is_named_and_leaks_nothing(post, slack, output, form, reply, expected):
    slack.refuse = lambda request: reply
    post.put(alert())
    post.start(team=getattr(slack, form) + "?optional=yes")
    assert post.wait_for_error() == expected
    assert post.health().waiting == 1
    assert "Secret123" not in output()


def test_retry_after_may_be_a_date():
    reply = Response()
    reply.headers["Retry-After"] = formatdate(time.time() + 1000, usegmt=True)
    assert 900 < retry_after(reply) <= 1000


@pytest.mark.parametrize("form", ["url", "bot_url"])
def test_retry_after_is_honoured_even_when_more_messages_come(post, slack, quick_retries, form):
    refused_at = []

    def refuse_once(request):
        if not refused_at:
            refused_at.append(time.time())
            return 429, {"ok": False, "error": "ratelimited"}, {"Retry-After": "0.3"}
        return None

    slack.refuse = refuse_once
    post.put(alert("a"))
    post.start(team=getattr(slack, form))
    wait_for(lambda: refused_at)
    post.put(alert("b"))
    post.wait_until_empty()
    assert slack.messages[0].at >= refused_at[0] + 0.3


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        ("url", (404, "no_service")),
        ("url", (410, "channel_is_archived")),
        ("bot_url", (200, {"ok": False, "error": "token_revoked"})),
    ],
)
def test_a_revoked_url_is_left_alone_for_long(post, slack, form, reply):
    post.retime(first_delay=0.001)
    slack.refuse = lambda request: reply
    post.put(alert())
    post.start(team=getattr(slack, form))
    post.wait_for_error()
    time.sleep(0.1)  # room for the mistake
    assert len(slack.requests) == 1


def test_a_finish_with_an_open_fault_is_not_green(post, slack):
    levels = {"a": Severity.INFO, "b": Severity.WARNING}
    finishes = [alert(n, "finished", kind=Kind.FINISHED, severity=s) for n, s in levels.items()]
    post.deliver(slack.url, *finishes, alert(severity=Severity.WARNING))
    good, troubled, warning = (each.raw["attachments"][0]["color"] for each in slack.messages)
    assert good != troubled == warning


def test_a_silent_server_times_out(post, slack):
    slack.hang()
    post.put(alert())
    post.start(team=slack.url + "?rto=0.1")
    assert post.wait_for_error() == "no answer in time"


def test_a_message_refused_for_itself_does_not_block_the_queue(post, slack):
    slack.refuse = lambda request: b"poison" in request.body and (400, "invalid_payload")
    post.deliver(slack.url, alert("a", summary="poison"), alert("poison"), alert("c"))
    first, second, third = slack.messages
    assert first.title == "a: non_finite"
    assert "watcher incidents" in first.text
    assert "could not send" in second.title
    assert third.title == "c: non_finite"


def test_nothing_is_dropped_when_everything_is_refused(post, slack, quick_retries):
    slack.refuse = lambda request: (400, "invalid_payload")
    post.put(alert())
    post.start(team=slack.url)
    wait_for(lambda: len(slack.requests) > 15)
    assert post.health().waiting == 1


def test_a_retry_skips_the_channel_that_has_the_message(post, slack, quick_retries):
    slack.refuse = lambda request: b"#second" in request.body and (503, "busy")
    post.put(alert())
    post.start(team=slack.bot_url + "/#second")
    post.wait_for_error()
    slack.refuse = lambda request: None
    post.wait_until_empty()
    assert [message.raw["channel"] for message in slack.messages] == ["#alerts", "#second"]
