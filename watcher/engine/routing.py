"""Decides who hears about which incident, and when."""

from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase

from msgspec import Struct

from watcher.engine.ledger import Entry, Ledger, Quote
from watcher.model.incident import ACTION, Severity
from watcher.model.message import DestinationKind, Kind
from watcher.model.restart import Reason
from watcher.model.status import Silence
from watcher.rules import catalog, finished

EVERY_RULE = "*"

_Known = tuple[tuple[str, Severity] | None, Quote | None]


class Recipient(Struct, frozen=True):
    name: str
    min_severity: Severity = Severity.WARNING
    kind: DestinationKind = DestinationKind.PEOPLE

    @property
    def is_reminded(self) -> bool:
        """Whether it is for a person who can be reminded, and can say that they have seen it."""
        return self.kind in (DestinationKind.PEOPLE, DestinationKind.PAGER)


LOG = Recipient("", Severity.INFO, DestinationKind.LOG)


class Audience(Struct, frozen=True):
    recipients: Sequence[Recipient] = ()
    muted: Collection[str] = ()
    remind_after: float | None = None
    dormant: bool = False  # of such a run they hear little but recoveries

    def hears(self, recipient: Recipient, rule: str) -> bool:
        return recipient == LOG or not (rule in self.muted or EVERY_RULE in self.muted)

    def wanting(self, rule: str, severity: Severity) -> list[Recipient]:
        if self.dormant and not (catalog.spec_of(rule).always_news or rule == ACTION):
            return []
        return [r for r in self.recipients if r.min_severity <= severity and self.hears(r, rule)]

    def of_finish(self) -> list[str]:
        wanting = self.wanting(finished.RULE.name, Severity.WARNING)
        return [r.name for r in wanting if r.kind is not DestinationKind.ALERTMANAGER]


class Notice(Struct):
    kind: Kind
    entry: Entry
    recipients: list[str]
    earlier: tuple[str, Severity] | None = None  # what these recipients were last told
    also_at: list[int] = []  # steps of like incidents that came and went in the same stretch
    quote: Quote | None = None  # the alert that these recipients last got, where it is known


def muted_rules(silences: Sequence[Silence], *names: str) -> set[str]:
    return {
        silence.rule or EVERY_RULE
        for silence in silences
        if any(matches(silence.run_glob, name) for name in names)
    }


def matches(glob: str, path: str) -> bool:
    """Return whether the glob matches the end of the path, or of a folder above it."""
    # Padded so that only whole components match, and an absolute glob only at the start.
    glob, path = f"/{glob.rstrip('/')}/", f"/{path}/"
    return glob in path or fnmatchcase(path, f"*{glob}*")


def route(ledger: Ledger, audience: Audience, now: float) -> list[Notice]:
    """Return the notices that are due now, and mark them as told."""
    pending = [entry for entry in ledger.entries if not entry.done]
    notices: list[Notice] = []
    for entry in sorted(pending, key=_precedence):
        if entry.incident.is_open:
            notices += _while_open(entry, ledger, audience, now)
        else:
            notices += _once_ended(entry, ledger, audience)
    # Recoveries first: the end of one incident must not arrive after the start of the next.
    return sorted(_fold_passed(notices), key=lambda notice: notice.entry.incident.is_open)


def _while_open(entry: Entry, ledger: Ledger, audience: Audience, now: float) -> Iterator[Notice]:
    fault = entry.incident.fault
    wanting = _unexplained(entry, ledger, audience)
    entry.routed = fault.severity
    behind = [r for r in wanting if entry.told.get(r.name) != (fault.rule, fault.severity)]
    if entry.dismissed:  # Alertmanager is no longer told that it fires, so it lapses there
        for recipient in audience.recipients:
            if recipient.kind is DestinationKind.ALERTMANAGER:
                entry.told.pop(recipient.name, None)
    for (earlier, quote), names in _by_what_they_know(entry, behind).items():
        yield Notice(Kind.ESCALATED if earlier else Kind.OPENED, entry, names, earlier, quote=quote)
        entry.told.update(dict.fromkeys(names, (fault.rule, fault.severity)))
        entry.quotes.update(dict.fromkeys(names, Quote(entry.incident.step, fault.message)))
        entry.told_at = now
    if behind or fault.severity is not Severity.CRITICAL or audience.remind_after is None:
        return
    people = [r.name for r in wanting if r.is_reminded]
    if people and now - entry.told_at >= audience.remind_after * 2**entry.reminders:
        yield Notice(Kind.REMINDER, entry, people)
        entry.told_at, entry.reminders = now, entry.reminders + 1


def _once_ended(entry: Entry, ledger: Ledger, audience: Audience) -> Iterator[Notice]:
    fault = entry.incident.fault
    entry.done = True
    is_news = not (entry.dismissed or entry.superseded)
    told = [
        r
        for r in audience.recipients
        if r.name in entry.told
        and (
            r.kind is DestinationKind.PAGER
            or (
                is_news
                and (r.kind is DestinationKind.ALERTMANAGER or audience.hears(r, fault.rule))
            )
        )
    ]
    for (earlier, quote), names in _by_what_they_know(entry, told).items():
        yield Notice(Kind.RESOLVED, entry, names, earlier, quote=quote)
    entry.quotes = {}
    if not entry.dropped and (entry.routed is None or entry.routed < fault.severity):
        names = [r.name for r in _unexplained(entry, ledger, audience) if r.name not in entry.told]
        if names:
            yield Notice(Kind.PASSED, entry, names)
            entry.told.update(dict.fromkeys(names, (fault.rule, fault.severity)))


def _by_what_they_know(entry: Entry, recipients: Sequence[Recipient]) -> dict[_Known, list[str]]:
    groups: dict[_Known, list[str]] = {}
    for name in (each.name for each in recipients):
        earlier = entry.told.get(name)
        groups.setdefault((earlier, entry.quotes.get(name) if earlier else None), []).append(name)
    return groups


def _unexplained(entry: Entry, ledger: Ledger, audience: Audience) -> list[Recipient]:
    """Return the recipients to whom the incident is news, as no other has explained it."""
    if entry.dismissed or entry.superseded or entry.not_restarted is Reason.UNDECIDED:
        return []
    fault = entry.incident.fault
    informed = {name for other in ledger.entries if _explains(other, entry) for name in other.told}
    return [
        recipient
        for recipient in audience.wanting(fault.rule, fault.severity)
        if recipient.name not in informed and not (recipient.is_reminded and entry.acknowledged)
    ]


def _explains(known: Entry, effect: Entry) -> bool:
    if known.dropped or known.dismissed:
        return False
    if known.incident.fault.severity < effect.incident.fault.severity:
        return False
    if effect.incident.is_open and not known.incident.is_open:
        return False
    if known.incident.key == effect.incident.key:  # the log and a probe both saw it
        return known.from_rows != effect.from_rows and known.incident.is_open and not effect.told
    return known.overlaps(effect.incident) and catalog.explains(
        known.incident, effect.incident.fault
    )


def _precedence(entry: Entry) -> int:
    """Return an incident's place in routing. Those that explain others come first."""
    return catalog.precedence(entry.incident.fault.rule)


def _fold_passed(notices: list[Notice]) -> list[Notice]:
    first: dict[tuple[str, ...], Notice] = {}
    folded = []
    for notice in notices:
        key = (notice.entry.incident.fault.rule, *notice.recipients)
        if notice.kind is Kind.PASSED and first.setdefault(key, notice) is not notice:
            first[key].also_at.append(notice.entry.incident.step)
        else:
            folded.append(notice)
    return folded
