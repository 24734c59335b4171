"""The body of a message as lines, in the one order that terminals, chats and mail all use."""

from watcher.model.message import Fact, Message, Role

_WAY_BACK = (Role.CHECKPOINT, Role.RECOVERY, Role.RESUME, Role.CAVEAT)


def way_back(message: Message) -> list[Fact]:
    """Return the facts that say how to get the run back."""
    return [fact for fact in message.facts if fact.role in _WAY_BACK]


def details(message: Message) -> list[Fact]:
    """Return the other facts. The host is always among them."""
    rest = [fact for fact in message.facts if fact.role not in _WAY_BACK]
    has_host = any(fact.role is Role.HOST for fact in rest)
    return rest if has_host else [*rest, Fact("Host", message.host, Role.HOST)]


def body(message: Message) -> list[Fact]:
    """Return all that stands under the title, most important first. Some lines have no label."""
    lines = [Fact("", message.summary), *way_back(message)]
    lines += [Fact("Try", message.advice), Fact("", message.sparkline), *details(message)]
    return [line for line in lines if line.text]
