"""What a storm's digest says of its runs as a whole."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence

from watcher.model.message import Kind, Message, Role, Score
from watcher.model.text import duration, number, printable
from watcher.rules import stall

_LISTED = 3


def overview(storm: Sequence[Message], covered: int) -> list[str]:
    """`storm` has one message for each run, of which this digest covers so many."""
    first, times = storm[0], [message.created_at for message in storm]
    what = f"{len(storm)} {subjects(storm)} {_event(storm)}"
    what += f", within {duration(span)}." if (span := max(times) - min(times)) >= 1 else "."
    lines = [what + (f" This message is about {covered} of them." if covered < len(storm) else "")]
    if best := best_trial(storm):
        message, score = best
        lines.append(f"Best: {message.name}, with {score.metric} {number(score.value)}")
    if any(message.cause for message in storm) and first.kind is not Kind.RESOLVED:
        lines.append(f"Cause: {tally(message.cause or 'not known' for message in storm)}")
    if folder := _shared_folder(storm):
        lines.append(f"All under: {folder}")
    lines.append(f"Host: {tally(message.host for message in storm)}")
    return [printable(line) for line in lines]


def subjects(messages: Sequence[Message]) -> str:
    """Disks and watched folders have alerts too."""
    roles = (fact.role for message in messages for fact in message.facts)
    return "runs" if Role.RUN in roles else "places"


def best_trial(storm: Sequence[Message]) -> tuple[Message, Score] | None:
    """By the metric that most of them have."""
    scored = [(message, message.score) for message in storm if message.score]
    if not scored:
        return None
    ((metric, _),) = Counter(score.metric for _, score in scored).most_common(1)
    rivals = [each for each in scored if each[1].metric == metric]
    pick = max if rivals[0][1].higher_is_better else min
    return pick(rivals, key=lambda each: each[1].value) if len(rivals) > 1 else None


def tally(values: Iterable[str]) -> str:
    """Such as `node-7`, or `node-7 (40), node-8 (2), node-9 (1) and 5 more`."""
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
