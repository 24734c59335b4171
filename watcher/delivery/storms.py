"""Which waiting messages go now, and which are held so that many of a kind go as one.

A storm is many messages of one kind in close succession, as when a node takes its runs down.
A held message simply stays in the outbox. Only the timing is kept here, so a restart loses none.
"""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct, structs

from watcher.delivery.timing import USUAL, Timing
from watcher.model.incident import Severity
from watcher.model.message import Kind, Message

FEW = 3  # runs whose messages of one kind go at once, and in full
QUIET = 300.0  # without a new message, after which the storm is over
_QUIET_SWEEP = 1800.0  # trials finish further apart than an outage's runs stop
_EARLY = 7  # of the ten may be spent on a lull, a new cause or a long list of names
_MOST_SENT_SINGLY = 5
_ALERTS = (Kind.OPENED, Kind.ESCALATED)

Queued = tuple[int, Message]
_Key = tuple[Kind, str, str]


class Batch(Struct, frozen=True):
    """What one notification is to cover, as far as it fits."""

    messages: Sequence[Message]
    storm: Sequence[Message] = ()  # the latest of each run in their storm, sent or not
    most_parts: int | None = None  # notifications that naming every run may take


class _Storm:
    """The messages of one kind that have come in close succession."""

    def __init__(self, quiet: float, timing: Timing) -> None:
        self._timing = timing
        self.quiet = quiet
        self.runs: dict[str, Message] = {}
        self.newest = 0  # outbox id
        self.arrived_at = self.sent_at = 0.0
        self.notifications = 0
        self.told: set[tuple[Severity, Kind, str]] = set()

    def due_at(self) -> float:
        if len(self.runs) <= FEW or self.notifications < FEW:
            return self.arrived_at
        windows = self._timing.storm_windows
        window = windows[min(self.notifications - FEW, len(windows) - 1)]
        pause = self._timing.storm_lull if self.notifications < _EARLY else self.quiet
        return min(self.sent_at + window, self.arrived_at + pause)

    def is_news(self, message: Message) -> bool:
        """Return whether it says something that the storm's notifications so far have not."""
        if message.kind not in _ALERTS:
            return False
        if all(severity < message.severity for severity, *_ in self.told):
            return True
        return self.notifications < _EARLY and _variety(message) not in self.told


class Storms:
    """Plans what one destination is sent next. Every `now` is monotonic."""

    def __init__(self, timing: Timing = USUAL) -> None:
        self._timing = timing
        self._storms: dict[_Key, _Storm] = {}
        self._released: set[int] = set()  # the rest of a list that took several notifications

    def plan(
        self, waiting: Sequence[Queued], now: float, *, flush: bool = False
    ) -> tuple[list[int], Batch]:
        """Return the ids and the batch to send next, which are empty if all are held."""
        self._observe(waiting, now)
        before = _predecessors(waiting)
        due = self._due(waiting, before, now) if not flush else list(waiting)
        lone = _in_order([each for each in due if not self._is_in_storm(each[1])], before)
        if lone or not due:
            chosen = lone if len(lone) > _MOST_SENT_SINGLY else lone[:1]
            return [id_ for id_, _ in chosen], Batch([message for _, message in chosen])
        sizes = Counter(_key(message) for _, message in due)
        key = min((_key(each) for id_, each in due if not before[id_]), key=sizes.__getitem__)
        chosen = _in_order([each for each in due if _key(each[1]) == key], before)
        storm = self._storms[key]
        most_parts = max(1, _EARLY - storm.notifications)
        batch = Batch([each for _, each in chosen], list(storm.runs.values()), most_parts)
        return [id_ for id_, _ in chosen], batch

    def note_sent(self, messages: Sequence[Message], rest: Sequence[int], now: float) -> None:
        """Note that one notification covered these. `rest` are the ids that did not fit in it."""
        self._released |= set(rest)
        for message in messages:
            if storm := self._storms.get(_key(message)):
                storm.told.add(_variety(message))
        for storm in filter(None, map(self._storms.get, set(map(_key, messages)))):
            # One run that comes and goes all night makes no storm.
            storm.notifications = min(storm.notifications + 1, len(storm.runs))
            storm.sent_at = now

    def due_in(self, waiting: Sequence[Queued], now: float) -> float | None:
        """Return the seconds until a held message is due, after a plan that was empty."""
        times = (self._storms[key].due_at() for key in {_key(each) for _, each in waiting})
        return min((at - now for at in times if at > now), default=None)

    def _observe(self, waiting: Sequence[Queued], now: float) -> None:
        oldest = {_key(message): id_ for id_, message in reversed(waiting)}
        self._storms = {
            key: storm
            for key, storm in self._storms.items()
            if now - storm.arrived_at < storm.quiet or 0 < oldest.get(key, 0) <= storm.newest
        }
        self._released &= {id_ for id_, _ in waiting}
        for id_, message in waiting:
            if (storm := self._storms.get(key := _key(message))) is None:
                quiet = _QUIET_SWEEP if message.kind is Kind.FINISHED else QUIET
                storm = self._storms[key] = _Storm(quiet, self._timing)
            if id_ > storm.newest:
                storm.newest, storm.arrived_at = id_, now
                storm.runs[message.run] = structs.replace(message, chart=None)

    def _is_in_storm(self, message: Message) -> bool:
        return len(self._storms[_key(message)].runs) > FEW

    def _due(
        self, waiting: Sequence[Queued], before: dict[int, set[int]], now: float
    ) -> list[Queued]:
        ids = set(self._released)
        for id_, message in reversed(waiting):
            storm = self._storms[_key(message)]
            if storm.due_at() <= now or storm.is_news(message):
                ids.add(id_)
                if message.kind in _ALERTS:  # it does not wait for the run's last recovery
                    ids |= before[id_]
        return _in_order([each for each in waiting if each[0] in ids], before)


def rarest_first(waiting: Sequence[Queued]) -> list[Queued]:
    """Put lone alerts before storms, for a destination that takes each message by itself."""
    sizes, before = Counter(_key(each) for _, each in waiting), _predecessors(waiting)
    rank: dict[int, int] = {}
    for id_, message in waiting:
        size = max(sizes[_key(message)], FEW)
        rank[id_] = max([size, *(rank[earlier] for earlier in before[id_])])
    return sorted(waiting, key=lambda each: rank[each[0]])


def _key(message: Message) -> _Key:
    kind = Kind.OPENED if message.kind in _ALERTS else message.kind
    return kind, message.rule, message.root


def _variety(message: Message) -> tuple[Severity, Kind, str]:
    return message.severity, message.kind, message.cause


def _predecessors(waiting: Sequence[Queued]) -> dict[int, set[int]]:
    """Return, for each id, the waiting messages that it must not overtake."""
    by_run: dict[str, list[Queued]] = {}
    before = {}
    for id_, message in waiting:
        earlier = by_run.setdefault(message.run, [])
        before[id_] = {other_id for other_id, other in earlier if _follows(message, other)}
        earlier.append((id_, message))
    return before


def _follows(message: Message, earlier: Message) -> bool:
    same_incident = bool(message.incident) and message.incident == earlier.incident
    return same_incident or message.rule == earlier.rule or message.kind is Kind.FINISHED


def _in_order(chosen: Sequence[Queued], before: dict[int, set[int]]) -> list[Queued]:
    """Leave out those that would overtake a message which was not chosen."""
    kept: dict[int, Message] = {}
    for id_, message in chosen:
        if before[id_] <= kept.keys():
            kept[id_] = message
    return list(kept.items())
