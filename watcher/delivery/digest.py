"""Many waiting messages as one."""

import html
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from watcher.delivery.layout import RenderedMessage, Room, tone
from watcher.model.message import Kind, Message
from watcher.model.text import printable

_TITLE_LENGTH = 200


class Digest(Struct, frozen=True):
    letter: RenderedMessage
    entries: list[list[str]]  # the lines for each message that it covers, title first


def digest(messages: Sequence[Message], room: Room) -> Digest:
    """Covers the oldest messages, as many as fit. Detail goes before any message does."""
    title_length = min(room.title or room.body // 4, _TITLE_LENGTH)
    space = room.body - (0 if room.title else title_length + 2)
    hosts = ", ".join(dict.fromkeys(printable(message.host) for message in messages))
    footer = [f"Host: {hosts}"]
    full = [_entry(message) for message in messages]
    for depth in (3, 2, 1):
        entries = [entry[:depth] for entry in full]
        count = _fitting([footer, *entries], space, room.lines) - 1
        if count == len(messages):
            break
    count = max(count, 1)
    entries, covered = entries[:count], messages[:count]
    text = "\n".join(_text(entry) for entry in [*entries, footer])
    letter = RenderedMessage(title=_title(covered, title_length), text=text, tone=tone(covered))
    return Digest(letter, entries)


def _entry(message: Message) -> list[str]:
    resume = [text for label, text in message.facts if label.startswith("Resume")]
    return [printable(line) for line in (message.title, message.summary, *resume[:1]) if line]


def _text(entry: list[str]) -> str:
    return "\n    ".join(entry)


def _size(text: str) -> int:
    """The most that a service may count: bytes, after escaping."""
    return len(html.escape(text, quote=False).encode())


def _fitting(entries: list[list[str]], space: int, max_lines: int) -> int:
    lines = 0
    for count, entry in enumerate(entries):
        space -= _size(_text(entry)) + 2
        lines += len(entry)
        if space < 0 or 0 < max_lines < lines:
            return count
    return len(entries)


def _title(messages: Sequence[Message], length: int) -> str:
    """Such as `5 non_finite, 1 stall resolved: a, b, c and 3 more`."""
    rules = Counter(
        message.rule + (" resolved" if message.kind is Kind.RESOLVED else "")
        for message in messages
    )
    head = printable(", ".join(f"{count} {rule}" for rule, count in rules.items()))
    names = list(dict.fromkeys(printable(message.name) for message in messages))
    for shown in range(min(len(names), length), 0, -1):
        rest = f" and {len(names) - shown} more" if shown < len(names) else ""
        title = f"{head}: {', '.join(names[:shown])}{rest}"
        if _size(title) <= length:
            return title
    return head if _size(head) <= length else f"{len(messages)} messages"
