"""Many waiting messages as one."""

import math
import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct

from watcher.delivery.layout import NotifyTone, RenderedMessage, Room, size, tone
from watcher.delivery.storms import Batch
from watcher.model.incident import Severity
from watcher.model.message import Kind, Message, Role, Score
from watcher.model.text import duration, number, printable
from watcher.rules import stall

_TITLE_LENGTH = 120
_LISTED = 3
_NAMES_ONLY = 0  # the depth below titles

_Entry = tuple[NotifyTone, list[str]]  # its lines, heading first


class Digest(Struct, frozen=True):
    rendered: RenderedMessage
    covered: int  # how many of the batch's oldest messages it stands for
    overview: list[str]
    entries: list[_Entry]


def digest(batch: Batch, room: Room) -> Digest:
    """Fit the batch into one notification. Detail is dropped before any name is."""
    total = len(batch.messages)

    def make(depth: int, covered: int, named: int, brief: bool = False) -> Digest:
        messages = batch.messages[:covered]
        hosts = printable(f"Host: {_tally(message.host for message in messages)}")
        lead = _overview(batch.storm, len({m.run for m in messages})) if batch.storm else [hosts]
        lead = [] if brief else lead
        entries = [_entry(m, depth) for m in messages] if depth else _names(messages[:named])
        if named < covered:
            entries.append(("info", [f"And {covered - named} more: see watcher incidents"]))
        text = "\n".join([*lead, *("\n    ".join(lines) for _, lines in entries)])
        length = min(room.title or room.body // 3, _TITLE_LENGTH)
        title = _title(messages, batch.storm, length)
        rendered = RenderedMessage(title=title, text=text, tone=tone(messages))
        return Digest(rendered, covered, lead, entries)

    def most(made: Callable[[int], Digest]) -> int:
        counts = range(1, total + 1)
        return bisect_left(counts, True, key=lambda count: not room.fits(made(count).rendered))

    for depth in (3, 2, 1, _NAMES_ONLY):
        if room.fits((whole := make(depth, total, total)).rendered):
            return whole
    brief = not room.fits(make(_NAMES_ONLY, total, 1).rendered)  # a text message, say
    count = max(1, most(lambda count: make(_NAMES_ONLY, count, count, brief)))
    if batch.most_parts is None or math.ceil(total / count) <= batch.most_parts:
        return make(_NAMES_ONLY, count, count, brief)
    return make(_NAMES_ONLY, total, most(lambda n: make(_NAMES_ONLY, total, n, brief)), brief)


def _entry(message: Message, depth: int) -> _Entry:
    resume = [fact.text for fact in message.facts if fact.role in (Role.RECOVERY, Role.RESUME)]
    lines = [printable(line) for line in (message.title, message.summary, *resume[:1]) if line]
    if score := message.score:
        lines[0] += printable(f" ({score.metric} {number(score.value)})")
    return tone([message]), lines[:depth]


def _names(messages: Sequence[Message]) -> list[_Entry]:
    groups: dict[str, list[Message]] = {}
    for message in messages:
        heading = _what(message)
        if message.kind is Kind.FINISHED and message.severity > Severity.INFO:
            heading += " with an open incident"
        elif message.cause and message.kind is not Kind.RESOLVED:
            heading += f", {message.cause}"
        groups.setdefault(heading, []).append(message)
    return [
        (tone(group), [printable(f"{heading}:"), ", ".join(_distinct_names(group))])
        for heading, group in groups.items()
    ]


def _distinct_names(messages: Sequence[Message]) -> list[str]:
    return sorted({message.run: printable(message.name) for message in messages}.values())


def _what(message: Message) -> str:
    return message.rule + (" resolved" if message.kind in (Kind.RESOLVED, Kind.PASSED) else "")


def _title(messages: Sequence[Message], storm: Sequence[Message], length: int) -> str:
    names = _distinct_names(messages)
    head = printable(_head(messages, storm, len(names)))
    if (best := _best_trial(storm)) and size(title := f"{head}, best: {best[0].name}") <= length:
        return printable(title)
    for shown in range(min(len(names), length), 0, -1):
        rest = f" and {len(names) - shown} more" if shown < len(names) else ""
        if size(title := f"{head}: {', '.join(names[:shown])}{rest}") <= length:
            return title
    return head if size(head) <= length else f"{len(messages)} messages"


def _head(messages: Sequence[Message], storm: Sequence[Message], runs: int) -> str:
    """Start the title: `[critical] stall in 497 runs`, or `5 non_finite, 1 stall resolved`."""
    if not storm:
        return ", ".join(f"{n} {what}" for what, n in Counter(map(_what, messages)).items())
    first, severity = messages[0], max(message.severity for message in messages)
    if first.kind is Kind.FINISHED:
        troubled = sum(message.severity > Severity.INFO for message in messages)
        return f"{runs} runs finished" + (f" ({troubled} with an open incident)" * (troubled > 0))
    tags = {
        Kind.RESOLVED: "resolved",
        Kind.PASSED: "already resolved",
        Kind.REMINDER: f"still {severity}",
    }
    return f"[{tags.get(first.kind, severity)}] {first.rule} in {runs} {_subjects(storm)}"


def _overview(storm: Sequence[Message], covered: int) -> list[str]:
    """Say what a storm's runs have in common. This digest is about `covered` of them."""
    first, times = storm[0], [message.created_at for message in storm]
    what = f"{len(storm)} {_subjects(storm)} {_event(storm)}"
    what += f", within {duration(span)}." if (span := max(times) - min(times)) >= 1 else "."
    lines = [what + (f" This message is about {covered} of them." if covered < len(storm) else "")]
    if best := _best_trial(storm):
        message, score = best
        lines.append(f"Best: {message.name}, with {score.metric} {number(score.value)}")
    if any(message.cause for message in storm) and first.kind is not Kind.RESOLVED:
        lines.append(f"Cause: {_tally(message.cause or 'not known' for message in storm)}")
    if folder := _shared_folder(storm):
        lines.append(f"All under: {folder}")
    lines.append(f"Host: {_tally(message.host for message in storm)}")
    return [printable(line) for line in lines]


def _subjects(messages: Sequence[Message]) -> str:
    """Name what the messages are about, since disks and watched folders have alerts too."""
    roles = (fact.role for message in messages for fact in message.facts)
    return "runs" if Role.RUN in roles else "places"


def _best_trial(storm: Sequence[Message]) -> tuple[Message, Score] | None:
    """Pick the best finished run, by the metric that most of them have."""
    scored = [(message, message.score) for message in storm if message.score]
    if not scored:
        return None
    ((metric, _),) = Counter(score.metric for _, score in scored).most_common(1)
    rivals = [each for each in scored if each[1].metric == metric]
    pick = max if rivals[0][1].higher_is_better else min
    return pick(rivals, key=lambda each: each[1].value) if len(rivals) > 1 else None


def _tally(values: Iterable[str]) -> str:
    """Count the values, as in `node-7`, or `node-7 (40), node-8 (2), node-9 (1) and 5 more`."""
    counts = Counter(values)
    if len(counts) == 1:
        return next(iter(counts))
    listed = ", ".join(f"{value} ({count})" for value, count in counts.most_common(_LISTED))
    return listed + (f" and {len(counts) - _LISTED} more" if len(counts) > _LISTED else "")


def _event(storm: Sequence[Message]) -> str:
    rule = storm[0].rule
    stopped = rule == stall.RULE.name and all(
        message.incident in ("", *stall.STOPPED_KEYS) for message in storm
    )
    return {
        Kind.FINISHED: "finished",
        Kind.RESOLVED: f"had their {rule} resolved",
        Kind.PASSED: f"had {rule}, which is already over",
        Kind.REMINDER: f"still have {rule}",
    }.get(storm[0].kind, "stopped together" if stopped else f"raised {rule} together")


def _shared_folder(storm: Sequence[Message]) -> str:
    paths = [message.run for message in storm]
    return os.path.commonpath(paths).rstrip("/") if all(map(os.path.isabs, paths)) else ""
