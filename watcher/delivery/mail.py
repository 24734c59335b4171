"""Messages and digests as HTML email."""

from collections.abc import Sequence
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from msgspec import structs

from watcher.delivery.digest import Digest
from watcher.delivery.layout import PICTURE_NAME, RenderedMessage, details, plain, tone
from watcher.model.message import Message
from watcher.model.text import printable

_COLOURS = {"info": "#2563eb", "success": "#15803d", "warning": "#b45309", "failure": "#b91c1c"}


@cache
def template() -> Template:
    environment = Environment(
        loader=PackageLoader("watcher.delivery", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda text: printable(str(text)),
    )
    return environment.get_template("mail.html")


def message_mail(message: Message, picture: bytes) -> RenderedMessage:
    letter = plain(message)
    page = template().render(
        title=letter.title,
        colour=_COLOURS[letter.tone],
        message=message,
        details=details(message),
        picture=PICTURE_NAME if picture else "",
    )
    return structs.replace(letter, html=page, picture=picture)


def digest_mail(digest: Digest, messages: Sequence[Message]) -> RenderedMessage:
    page = template().render(
        title=digest.letter.title,
        colour=_COLOURS[digest.letter.tone],
        entries=[
            (_COLOURS[tone([message])], lines)
            for message, lines in zip(messages, digest.entries, strict=True)
        ],
        host=messages[0].host,
    )
    return structs.replace(digest.letter, html=page)
