import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.outbox import alert
from watcher.delivery.digest import digest
from watcher.delivery.layout import Room
from watcher.model.message import Kind


def sweep(count):
    return [alert(f"run-{index:04}") for index in range(count)]


def test_five_go_singly(post, slack):
    post.deliver(slack.url, *sweep(5))
    assert len(slack.messages) == 5


@pytest.mark.parametrize("kind", ["slack", "mail"])
@pytest.mark.parametrize("count", [6, 30])
def test_more_make_one_digest_that_names_each_run_and_rule(post, request, kind, count):
    server = request.getfixturevalue(kind)
    post.deliver(server.url, *sweep(count))
    (message,) = server.messages
    assert message.title.startswith(f"{count} non_finite: run-0000, run-0001")
    for each in sweep(count):
        assert each.title in message.text.splitlines()
        assert f"{each.run}/checkpoint-150" in message.text


@pytest.mark.parametrize("option", ["", "?blocks=yes"])
def test_a_long_backlog_is_split_in_order_with_no_line_cut(post, slack, option):
    post.deliver(slack.url + option, *sweep(600))
    texts = [
        message.text or message.raw["attachments"][0]["blocks"][1]["text"]["text"]
        for message in slack.messages
    ]
    named = [line for text in texts for line in text.splitlines() if line.startswith("run-")]
    assert named == [each.title for each in sweep(600)]
    assert 1 < len(slack.messages) < 10


def test_a_refused_digest_is_sent_singly_until_the_culprit_is_out(post, slack):
    slack.refuse = lambda request: b"poison" in request.body and (400, "invalid_payload")
    post.deliver(slack.url, alert("a", summary="poison"), *sweep(8))
    assert [message.title[:13] for message in slack.messages] == ["a: non_finite", "8 non_finite:"]


def test_the_title_tells_recoveries_apart():
    messages = [alert("a"), alert("b"), alert("a", "stall", kind=Kind.RESOLVED)]
    made = digest(messages, Room(title=250, body=9999))
    assert made.letter.title == "2 non_finite, 1 stall resolved: a, b"


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.text("a&<模", min_size=1, max_size=40), min_size=2, max_size=30),
    st.builds(Room, st.sampled_from([0, 50, 250]), st.integers(100, 3000), st.integers(0, 12)),
)
def test_a_digest_fits_its_room(names, room):
    made = digest([alert(name) for name in names], room)
    title, text = made.letter.title, made.letter.text
    assert made.entries
    if len(made.entries) > 1:
        assert len(text if room.title else f"{title}\r\n{text}") <= room.body
        assert len(title) <= (room.title or room.body)
        assert len(text.splitlines()) <= (room.lines or 9999)
