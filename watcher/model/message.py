"""A notification, worded but not yet laid out for any destination, and the queue it waits in."""

from collections.abc import Sequence
from enum import Enum
from typing import Protocol

from msgspec import Struct

from watcher.model.curve import Chart
from watcher.model.incident import Severity


class Kind(Enum):
    OPENED = "opened"
    ESCALATED = "escalated"
    REMINDER = "reminder"
    RESOLVED = "resolved"
    PASSED = "passed"  # opened and healed before anyone could be told
    FINISHED = "finished"
    NOTICE = "notice"  # a one-off about watcher itself, or a test


class DestinationKind(Enum):
    """How a destination treats what it is sent."""

    PEOPLE = "people"  # a chat or a mailbox, which gets digests and reminders
    PAGER = "pager"  # keeps a page open until told, so it gets every end, even under a silence
    ALERTMANAGER = "alertmanager"  # holds what is firing, so it gets repeats but no reminders
    LOG = "log"  # watcher's own log and terminal, which no silence mutes


class Role(Enum):
    """What a fact is for. Layouts go by this, never by a label or a text."""

    DETAIL = "detail"
    RUN = "run"  # the path of the run that the message is about
    HOST = "host"
    LINK = "link"  # the address of the run's page
    COMMAND = "command"  # a command to copy that is no part of getting the run back
    CHECKPOINT = "checkpoint"  # which checkpoint is the last good one
    RECOVERY = "recovery"  # a command to copy that gets the run back
    RESUME = "resume"  # the argument or path to resume with
    CAVEAT = "caveat"  # what to know before relying on that checkpoint


class Fact(Struct, frozen=True, array_like=True):
    """One labelled line of a message, a report or a page."""

    label: str
    text: str
    role: Role = Role.DETAIL

    @property
    def is_to_copy(self) -> bool:
        return self.role in (Role.COMMAND, Role.RECOVERY, Role.RESUME)

    def __str__(self) -> str:
        return f"{self.label}: {self.text}" if self.label else self.text


class Score(Struct, frozen=True):
    """The figure by which a finished run is compared with the other trials of its sweep."""

    metric: str
    value: float
    higher_is_better: bool = False


class Message(Struct, frozen=True, kw_only=True):
    """One notification. Every string is plain, printable text that a destination must escape."""

    kind: Kind
    rule: str
    severity: Severity
    run: str  # absolute path; the root, filesystem or host where it is not about one run
    name: str  # short name of the same
    host: str
    title: str
    summary: str
    facts: list[Fact] = []
    advice: str = ""
    sparkline: str = ""  # with its caption
    chart: Chart | None = None
    created_at: float = 0.0
    earlier: tuple[str, Severity] | None = None  # rule and severity that an escalation replaces
    incident: str = ""  # its key within the run, the same from the alert to the recovery
    cause: str = ""  # in a few plain words
    root: str = ""  # of a finish: the watched path that the run is under
    score: Score | None = None  # of a finish


class Outbox(Protocol):
    """The durable queue of each destination's messages. It is safe to call from any thread.

    Ids rise, and none is given out twice.
    """

    def waiting(self, destination: str, limit: int) -> list[tuple[int, Message]]:
        """Return the oldest unsent messages, with their ids."""

    def mark_sent(self, destination: str, ids: Sequence[int], now: float) -> None: ...

    def mark_failed(self, destination: str, error: str, now: float) -> None:
        """Record an attempt that failed. `error` must hold no secret."""

    def mark_skipped(self, destination: str, error: str) -> None:
        """Record that the last message left out a recipient. The destination is not failing."""
