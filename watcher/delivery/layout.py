"""A message as plain text, and the form in which anything is handed to a service."""

import html
from collections.abc import Callable, Sequence
from typing import Literal, get_args

from msgspec import Struct, structs

from watcher.model.incident import Severity
from watcher.model.message import Kind, Message
from watcher.model.text import printable
from watcher.present.lines import body

PICTURE_NAME = "chart.png"
NotifyTone = Literal["info", "success", "warning", "failure"]  # mildest first; Apprise's names
_TONES: tuple[NotifyTone, ...] = get_args(NotifyTone)


class RenderedMessage(Struct, frozen=True, kw_only=True):
    title: str
    text: str
    tone: NotifyTone
    html: str = ""  # sent instead of the text
    picture: bytes = b""  # shown in the HTML
    thread: str = ""  # messages that have the same one belong together


class Room(Struct, frozen=True):
    """What one notification to a service can hold."""

    title: int  # 0: the title is put in front of the body
    body: int
    lines: int = 0  # 0: any number
    escape: Callable[[str], str] = str  # what the plugin turns plain text into

    def fits(self, rendered: RenderedMessage) -> bool:
        text = f"{rendered.title}\r\n{rendered.text}"  # some services count the title in the body
        too_tall = 0 < self.lines <= (rendered.text if self.title else text).count("\n")
        return not too_tall and size(text) <= self.body and len(self.escape(text)) <= self.body


def size(text: str) -> int:
    """Return the most that a service may count, which is bytes after HTML escaping."""
    return len(html.escape(text, quote=False).encode())


def identity(message: Message) -> tuple[float, str]:
    """Return what tells this message from others, wherever its outbox id is not at hand."""
    return message.created_at, message.title


def tone(messages: Sequence[Message]) -> NotifyTone:
    return max(map(_tone, messages), key=_TONES.index)


def _tone(message: Message) -> NotifyTone:
    if message.kind is Kind.RESOLVED:
        return "success"
    if message.severity is Severity.INFO:
        return "success" if message.kind is Kind.FINISHED else "info"
    return "failure" if message.severity is Severity.CRITICAL else "warning"


def plain(message: Message, room: Room | None = None) -> RenderedMessage:
    """Lay out a message as text, without its last lines if they do not fit.

    Lines are left out whole, since half a command could do harm.
    """
    lines = [printable(str(line)) for line in body(message)]
    title = printable(message.title)
    rendered = RenderedMessage(
        title=title, text="\n".join(lines), tone=tone([message]), thread=message.run
    )
    while room and len(lines) > 1 and not room.fits(rendered):
        lines.pop()
        rendered = structs.replace(rendered, text="\n".join(lines))
    return rendered


def stand_ins(message: Message) -> list[RenderedMessage]:
    """Return ever less of a refused message, down to one that holds nothing of the user's."""
    text = "This destination refused the full message. `watcher incidents` has the details."
    title = message.title.encode("ascii", "backslashreplace").decode()
    return [
        RenderedMessage(title=printable(each), text=text, tone=tone([message]))
        for each in (title[:200], "watcher has a message that it could not send")
    ]
