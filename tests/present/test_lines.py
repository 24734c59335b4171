import msgspec

from tests.support.outbox import alert
from watcher.model.codec import pack, unpack
from watcher.model.message import Message
from watcher.present.lines import body


def test_the_way_back_comes_straight_after_the_summary():
    labels = [line.label for line in body(alert())]
    assert labels == ["", "Resume with", "Try", "", "Run", "Host"]


def test_a_message_stored_with_facts_as_pairs_is_shown_whole():
    stored = msgspec.to_builtins(alert()) | {"facts": [["Resume with", "/a/checkpoint-1"]]}
    assert "Resume with: /a/checkpoint-1" in map(str, body(unpack(pack(stored), Message)))
