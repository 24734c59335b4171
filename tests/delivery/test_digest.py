import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.outbox import alert, sweep
from watcher.delivery.digest import digest
from watcher.delivery.layout import Room
from watcher.delivery.storms import Batch
from watcher.model.message import Kind


def test_three_go_singly(post, slack):
    post.deliver(slack.url, *sweep(3))
    assert len(slack.messages) == 3


@pytest.mark.parametrize("kind", ["slack", "mail"])
@pytest.mark.parametrize("count", [4, 30])
def test_more_make_one_digest_that_names_each_run_and_rule(post, request, kind, count):
    server = request.getfixturevalue(kind)
    post.deliver(server.url, *sweep(count))
    (message,) = server.messages
    assert message.title.startswith(f"[critical] non_finite in {count} runs: run-0000, run-0001")
    for each in sweep(count):
        assert each.title in message.text.splitlines()
        assert f"{each.run}/checkpoint-150" in message.text


@pytest.mark.parametrize("option", ["", "?blocks=yes"])
def test_a_long_backlog_is_split_in_order_with_no_name_cut(post, slack, option):
    post.deliver(slack.url + option, *sweep(1200))
    texts = [
        message.text or message.raw["attachments"][0]["blocks"][1]["text"]["text"]
        for message in slack.messages
    ]
    named = re.findall(r"run-\d+", "\n".join(texts))
    assert named == [each.name for each in sweep(1200)]
    assert 1 < len(slack.messages) < 10


def test_a_refused_digest_is_sent_singly_until_the_culprit_is_out(post, slack):
    slack.refuse = lambda request: b"poison" in request.body and (400, "invalid_payload")
    post.deliver(slack.url, alert("a", summary="poison"), *sweep(8))
    assert [message.title[:13] for message in slack.messages] == ["a: non_finite", "[critical] no"]


def test_the_title_tells_recoveries_apart():
    messages = [alert("a"), alert("b"), alert("a", "stall", kind=Kind.RESOLVED)]
    made = digest(Batch(messages), Room(title=250, body=9999))
    assert made.rendered.title == "2 non_finite, 1 stall resolved: a, b"


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.text("a&<模", min_size=1, max_size=40), min_size=2, max_size=30),
    st.builds(Room, st.sampled_from([0, 50, 250]), st.integers(100, 3000), st.integers(0, 12)),
    st.booleans(),
)
def test_a_digest_fits_its_room(names, room, in_storm):
    messages = [alert(name) for name in names]
    made = digest(Batch(messages, messages if in_storm else ()), room)
    title, text = made.rendered.title, made.rendered.text
    assert made.entries
    if made.covered > 1:
        assert len(text if room.title else f"{title}\r\n{text}") <= room.body
        assert len(title) <= (room.title or room.body)
        assert len(text.splitlines()) <= (room.lines or 9999)
