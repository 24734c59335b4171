"""The stored state as people should see it: up to date, and with their own requests applied."""

import math
import time

from msgspec import field, structs

from watcher.engine.ledger import Ledger
from watcher.engine.run import Run
from watcher.model.status import Health, IncidentRecord, RunDetail, RunStatus, Silence
from watcher.present.ranking import OVER
from watcher.present.statuses import as_of, with_distinct_names
from watcher.present.views import View
from watcher.store.records import Acknowledgement, HostSubject, decode
from watcher.store.store import Store


class _Brief(RunStatus, frozen=True, kw_only=True):
    """A status that is quick to decode, since its bulky fields match no stored name."""

    recent_loss: list[float] = field(name="no recent_loss", default_factory=list)
    incidents: list[IncidentRecord] = field(name="no incidents", default_factory=list)
    blind: dict[str, str] = field(name="no blind", default_factory=dict)


class StoredFleet:
    """The `Fleet` that commands and the page read from a store."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def runs(self, *, in_brief_before: float | None = None) -> list[RunStatus]:
        """List the runs. Those over by `in_brief_before` come without their bulky fields."""
        stored, brief = self._statuses(in_brief_before)
        waiting, known_until = self._waiting(), self._known_until()
        for index, status in enumerate(stored):
            run = self._run(status.run, waiting) if status.run in waiting else None
            stored[index] = as_of(View(run).status() if run else status, known_until)
        return with_distinct_names(stored + brief)

    def detail(self, run: str) -> RunDetail | None:
        detail, record = self.store.detail(run), self.store.record(run)
        if detail is None:
            return None
        names = (each.name for each in self.runs() if each.run == run)
        status = structs.replace(detail.status, name=next(names, detail.status.name))
        status = as_of(status, self._known_until())
        incidents = _updated(detail.incidents, status.incidents)
        gone_at = record.missing_since if record else None
        return structs.replace(detail, status=status, incidents=incidents, gone_at=gone_at)

    def health(self) -> Health:
        return self.store.health()

    def incidents(self, limit: int) -> list[IncidentRecord]:
        still_open = [incident for run in self.runs() for incident in run.incidents]
        return _updated(self.store.incidents(limit), still_open)

    def silences(self, now: float) -> list[Silence]:
        return self.store.silences(now)

    def run(self, path: str) -> Run | None:
        """Return the run as it will be once the daemon has taken the waiting acknowledgements."""
        return self._run(path, self._waiting())

    def host_subjects(self) -> dict[str, HostSubject]:
        subjects, waiting = self.store.daemon_state().host_subjects, self._waiting()
        for key, subject in subjects.items():
            _acknowledge(subject.ledger, waiting.get(key, []))
        return subjects

    def _statuses(self, in_brief_before: float | None) -> tuple[list[RunStatus], list[RunStatus]]:
        if in_brief_before is None:
            return self.store.runs(), []
        whole, brief = [], []
        for (data,) in self.store.database.query("SELECT status FROM statuses"):
            run = decode(data, _Brief)
            if run and run.state in OVER and (run.alive_at or math.inf) < in_brief_before:
                brief.append(run)
            elif run := decode(data, RunStatus):
                whole.append(run)
        return whole, brief

    def _run(self, path: str, waiting: dict[str, list[Acknowledgement]]) -> Run | None:
        record = self.store.record(path)
        if record:
            _acknowledge(record.run.ledger, waiting.get(path, []))
        return record.run if record else None

    def _waiting(self) -> dict[str, list[Acknowledgement]]:
        waiting: dict[str, list[Acknowledgement]] = {}
        for request in self.store.acknowledgements():
            waiting.setdefault(request.run, []).append(request)
        return waiting

    def _known_until(self) -> float:
        """Return the time up to which runs were watched: now, or when the daemon last scanned."""
        health = self.store.health()
        return time.time() if health.running else health.swept_at or 0.0


def _acknowledge(ledger: Ledger, requests: list[Acknowledgement]) -> None:
    for request in requests:
        ledger.acknowledge(request.incident, request.at, dismiss=request.dismiss)


def _updated(history: list[IncidentRecord], newer: list[IncidentRecord]) -> list[IncidentRecord]:
    def identity(each: IncidentRecord) -> tuple[object, ...]:
        return each.run, each.rule, each.metric, each.step, each.end_step

    latest = {identity(each): each for each in newer}
    return [latest.get(identity(each), each) for each in history]
