"""The incidents of one run, root or host, with who has been told and what has been done.

Incidents that come from rows can be judged again at any time: after a resume, a change of
settings, or when a checkpoint fills in a live log. The ledger recognises the ones it already
knows, which is why judging again repeats no message.
"""

import math
from collections.abc import Sequence

from msgspec import Struct, structs

from watcher.history.row_incidents import REMEMBERED, worse
from watcher.model.incident import Fault, Incident, Severity
from watcher.model.restart import Reason


class Quote(Struct, frozen=True):
    """An alert as it was sent. The incident's own account moves on."""

    step: int
    message: str


class Ack(Struct, frozen=True):
    """Somebody has seen the incident, as it stood at this severity."""

    severity: Severity
    false_alarm: bool
    at: float


class Entry(Struct, kw_only=True):
    id: int
    incident: Incident
    from_rows: bool
    opened_at: float
    ended_at: float | None = None
    dropped: str | None = None  # why it ended, where the reason is not that it healed
    told: dict[str, tuple[str, Severity]] = {}  # recipient: the rule and severity they know
    quotes: dict[str, Quote] = {}  # recipient: the alert that they got
    told_at: float = 0.0
    reminders: int = 0
    routed: Severity | None = None  # its severity when routing last saw it open
    done: bool = False  # ended, and everyone who should know does
    acted_as: list[str] = []  # the rules for which commands have been decided
    actions: dict[str, str] = {}  # each action that was started, and how it went
    ack: Ack | None = None
    superseded: bool = False  # a worse one or a restart stands for it, so it is no news itself
    first_key: str = ""  # of its incident, if that has taken another since
    not_restarted: Reason | None = None  # under `watcher run`
    stops_training: bool = False  # watcher asks a dead run to stop, since no restart follows
    ended_the_job: bool = False  # watcher did, for this incident, with no restart to follow

    @property
    def key(self) -> str:
        """The key under which others file the incident, the same from the alert to the recovery."""
        return self.first_key or self.incident.key

    @property
    def acknowledged(self) -> bool:
        """Whether somebody has acknowledged or dismissed it, and it has not got worse since."""
        return self.ack is not None and self.incident.fault.severity <= self.ack.severity

    @property
    def dismissed(self) -> bool:
        return self.ack is not None and self.ack.false_alarm and self.acknowledged

    def tell_again(self) -> None:
        """Forget who was told, so that it is sent again, unless it was dismissed."""
        if not self.dismissed:
            self.told, self.quotes, self.ack = {}, {}, None

    def overlaps(self, other: Incident) -> bool:
        return self.incident.step <= _end(other) and other.step <= _end(self.incident)


class KnownIncident(Struct, frozen=True, kw_only=True):
    """An incident that was dealt with under another ledger, which is lost or of another folder."""

    id: int
    key: str
    step: int | None  # None: unknown
    ended: bool


class Ledger(Struct):
    entries: list[Entry] = []
    next_id: int = 1
    forgotten_until: int = -1  # ended incidents up to this step were pruned, and are old news
    finish_told: bool = False
    known: list[KnownIncident] = []  # no news if they turn up

    def successor(self) -> "Ledger":
        """Return a ledger for the same run in another folder, which repeats nothing of this one."""
        known = [
            KnownIncident(id=e.id, key=e.incident.key, step=e.incident.step, ended=e.done)
            for e in self.entries
            if e.from_rows and not e.dropped
        ]
        return Ledger(next_id=self.next_id, known=known)

    def open_entries(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.incident.is_open]

    def open_for(self, key: str) -> Entry | None:
        for entry in self.entries:
            if entry.incident.key == key and entry.incident.is_open and not entry.from_rows:
                return entry
        return None

    def report(self, key: str, fault: Fault | None, now: float, step: int = 0) -> bool:
        """Take a verdict that cannot be rebuilt from rows. Returns whether it is news."""
        entry = self.open_for(key)
        if entry is None:
            if fault:
                self._add(Incident(key, fault, step), now, from_rows=False)
            return fault is not None
        if fault is None:
            entry.incident.end_step, entry.ended_at = step, now
            return True
        earlier = entry.incident.fault
        entry.incident.fault = worse(earlier, fault)
        return fault.severity > earlier.severity

    def drop(self, entry: Entry, why: str, step: int, now: float) -> None:
        """End an incident that did not heal, or disown one that the history no longer holds."""
        entry.dropped = why
        if entry.incident.is_open:
            entry.incident.end_step, entry.ended_at = step, now

    def reconcile(self, incidents: Sequence[Incident], now: float, *, exact: bool) -> list[Entry]:
        """Line up with the incidents of a history. Returns the entries that it no longer holds.

        Unless `exact`, an incident that overlaps a known one of the same cause is that one.
        """
        known = {
            (entry.incident.key, entry.incident.step): entry
            for entry in self.entries
            if entry.from_rows and not entry.dropped
        }
        pairs = [(each, known.pop((each.key, each.step), None)) for each in incidents]
        for incident, entry in pairs:
            if entry is None and not exact:
                entry = _pop_overlapping(known, incident)
            bare = structs.replace(incident, trace=[])
            if entry and incident.is_open and not entry.incident.is_open:
                self.drop(entry, "the run went back into it", incident.step, now)
                entry = None
            if entry:
                entry.incident = bare
                entry.ended_at = None if incident.is_open else entry.ended_at or now
            elif incident.is_open or incident.step > self.forgotten_until:
                self._add(bare, now, from_rows=True)
        return list(known.values())

    def acknowledge(self, entry_id: int, at: float, *, dismiss: bool) -> None:
        for entry in self.open_entries():
            if entry.id == entry_id:
                entry.ack = Ack(entry.incident.fault.severity, dismiss, at)

    def copy_dismissals(self, dismissed: Sequence[Entry]) -> None:
        """Dismiss the incidents that these entries, from another ledger of the run, stand for."""
        for entry in self.entries:
            for known in dismissed:
                # An open incident overlaps all later ones, which nobody has looked at.
                began_within = known.incident.step >= entry.incident.step
                same = known.incident.key == entry.incident.key and known.overlaps(entry.incident)
                if same and began_within:
                    entry.ack = known.ack

    def shift(self, seconds: float) -> None:
        for entry in self.open_entries():
            entry.opened_at += seconds
            entry.told_at += seconds

    def prune(self) -> None:
        old = [entry for entry in self.entries[:-REMEMBERED] if entry.done]
        steps = [entry.incident.step for entry in old if entry.from_rows and not entry.dropped]
        self.forgotten_until = max([self.forgotten_until, *steps])
        gone = {entry.id for entry in old}
        self.entries = [entry for entry in self.entries if entry.id not in gone]

    def _add(self, incident: Incident, now: float, *, from_rows: bool) -> None:
        ended_at = None if incident.is_open else now
        self.entries.append(
            Entry(
                id=self.next_id,
                incident=incident,
                from_rows=from_rows,
                opened_at=now,
                ended_at=ended_at,
            )
        )
        self.next_id += 1


def _end(incident: Incident) -> float:
    return math.inf if incident.end_step is None else incident.end_step


def _pop_overlapping(known: dict[tuple[str, int], Entry], incident: Incident) -> Entry | None:
    for key, entry in known.items():
        if entry.incident.key == incident.key and entry.overlaps(incident):
            return known.pop(key)
    return None
