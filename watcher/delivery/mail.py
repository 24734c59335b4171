"""Messages and digests as HTML email."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from msgspec import structs

from watcher.delivery.digest import Digest
from watcher.delivery.layout import PICTURE_NAME, RenderedMessage, plain
from watcher.model.message import Message
from watcher.model.text import printable
from watcher.present import lines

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
    rendered = plain(message)
    page = template().render(
        title=rendered.title,
        colour=_COLOURS[rendered.tone],
        message=message,
        details=[*lines.way_back(message), *lines.details(message)],
        picture=PICTURE_NAME if picture else "",
    )
    return structs.replace(rendered, html=page, picture=picture)


def digest_mail(digest: Digest) -> RenderedMessage:
    page = template().render(
        title=digest.rendered.title,
        colour=_COLOURS[digest.rendered.tone],
        overview=digest.overview,
        entries=[(_COLOURS[tone], texts) for tone, texts in digest.entries],
    )
    return structs.replace(digest.rendered, html=page)
