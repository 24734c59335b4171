"""Holds back the daemon's messages that the launcher may say better, so that one goes out. Pure."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from watcher.model.incident import Severity
from watcher.model.message import Kind, Message
from watcher.rules import finished, stall, unreadable
from watcher.rules.base import Harm
from watcher.rules.catalog import spec_of

FOR_A_DECISION = 5.0
FOR_AN_EXIT = 60.0  # torchrun gives its other ranks 30 s to end


class Topic(Enum):
    """What of a run is not to be told."""

    HISTORY = "history"  # incidents that were over before this launch
    DEATH = "death"
    SETBACK = "setback"  # the death, the harm to the weights, and all that comes of a restart


class Held(NamedTuple):
    recipients: Sequence[str]
    message: Message
    since: float


class Screen:
    def __init__(self) -> None:
        self.healing = False
        self._held: list[Held] = []
        self._muted: set[tuple[str, Topic]] = set()
        self._untold: set[tuple[str, str]] = set()  # run and rule

    def mute(self, run: str, topic: Topic) -> None:
        self._muted.add((run, topic))
        self._held = [each for each in self._held if not self._drops(each.message)]

    def unmute(self, run: str) -> None:
        self._muted -= {(run, topic) for topic in Topic}

    def note_told(self, run: str, rule: str) -> None:
        """The launcher has told of an incident that stays open, so its recovery is news."""
        self._untold.discard((run, rule))

    def passes(self, recipients: Sequence[str], message: Message, now: float) -> bool:
        """If not, it is dropped, or comes out of `due`."""
        if self._drops(message):
            return False
        about = (message.run, message.rule)
        behind = any((each.message.run, each.message.rule) == about for each in self._held)
        if behind or self._may_be_replaced(message):
            self._held.append(Held(recipients, message, now))
            return False
        return True

    def due(self, now: float, *, is_dying: bool) -> list[Held]:
        """`is_dying`: the training process is gone, so the command should soon exit."""
        due: list[Held] = []
        for each in self._held:
            rule = each.message.rule
            at_exit = rule == finished.RULE.name or (rule == stall.RULE.name and is_dying)
            wait = FOR_AN_EXIT if at_exit else FOR_A_DECISION if self.healing else 0.0
            if now - each.since >= wait:
                due.append(each)
        self._held = [each for each in self._held if each not in due]
        return due

    def _may_be_replaced(self, message: Message) -> bool:
        if message.kind is Kind.FINISHED:
            return self.healing
        is_ruin = spec_of(message.rule).harm is Harm.RUINED and self.healing
        is_ruin &= message.severity is Severity.CRITICAL
        is_news = message.kind in (Kind.OPENED, Kind.ESCALATED)
        return is_news and (is_ruin or message.rule == stall.RULE.name)

    def _drops(self, message: Message) -> bool:
        about = (message.run, message.rule)
        topics = [topic for run, topic in self._muted if run == message.run]
        is_muted = any(_is_about(message, topic) for topic in topics)
        if message.kind is Kind.RESOLVED:
            is_muted |= about in self._untold  # nobody heard that it began
            self._untold.discard(about)
        elif is_muted and message.kind in (Kind.OPENED, Kind.ESCALATED):
            self._untold.add(about)
        return is_muted


def _is_about(message: Message, topic: Topic) -> bool:
    if topic is Topic.HISTORY:
        return message.kind is Kind.PASSED
    if topic is Topic.DEATH:
        return message.rule == stall.RULE.name
    rules = (stall.RULE.name, finished.RULE.name, unreadable.RULE.name)
    return message.rule in rules or spec_of(message.rule).harm is Harm.RUINED
