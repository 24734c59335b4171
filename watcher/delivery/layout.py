"""A message as plain text, and the form in which anything is handed to a service."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from watcher.model.incident import Severity
from watcher.model.message import Kind, Message
from watcher.model.text import printable

PICTURE_NAME = "chart.png"
Tone = Literal["info", "success", "warning", "failure"]  # mildest first; Apprise's names
_TONES: tuple[Tone, ...] = ("info", "success", "warning", "failure")


class Room(Struct, frozen=True):
    """What one notification to a service can hold."""

    title: int  # 0: the title is put in front of the body
    body: int
    lines: int = 0  # 0: any number


class RenderedMessage(Struct, frozen=True, kw_only=True):
    title: str
    text: str
    tone: Tone
    html: str = ""  # sent instead of the text
    picture: bytes = b""  # shown in the HTML


def identity(message: Message) -> tuple[float, str]:
    """Tells messages apart where an outbox id cannot, since ids may be given out again."""
    return message.created_at, message.title


def tone(messages: Sequence[Message]) -> Tone:
    return max(map(_tone, messages), key=_TONES.index)


def _tone(message: Message) -> Tone:
    if message.kind is Kind.RESOLVED:
        return "success"
    if message.severity is Severity.INFO:
        return "success" if message.kind is Kind.FINISHED else "info"
    return "failure" if message.severity is Severity.CRITICAL else "warning"


def details(message: Message) -> list[tuple[str, str]]:
    """The facts, with the host unless they name it already."""
    if any(label == "Host" for label, _ in message.facts):
        return message.facts
    return [*message.facts, ("Host", message.host)]


def plain(message: Message) -> RenderedMessage:
    """Most important first, since a phone folds and a small service cuts the rest."""
    lines = [message.summary, message.sparkline]
    lines += [f"{label}: {text}" for label, text in details(message)]
    lines.append(message.advice and f"Try: {message.advice}")
    text = "\n".join(printable(line) for line in lines if line)
    title = printable(message.title)
    return RenderedMessage(title=title, text=text or title, tone=tone([message]))


def stand_ins(message: Message) -> list[RenderedMessage]:
    """Ever less of a message that was refused, down to one that holds nothing of the user's."""
    text = "This destination refused the full message. `watcher incidents` has the details."
    title = message.title.encode("ascii", "backslashreplace").decode()
    return [
        RenderedMessage(title=printable(each), text=text, tone=tone([message]))
        for each in (title[:200], "watcher has a message that it could not send")
    ]
