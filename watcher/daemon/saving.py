"""Decides when a run's record goes to disk, and when its history leaves memory.

A record is a consistent snapshot, so an old one only means that some rows are read again after
a crash, as if watcher had been down. That is harmless unless something was said or done since.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

from watcher.daemon.dispatcher import Dispatcher
from watcher.model.snapshot import Snapshot
from watcher.present.views import View
from watcher.store.records import RunRecord
from watcher.store.store import Store

_BYTES_PER_CHANGE = 300  # of the record; the journal and whole pages make it about three times that
_PROMPT_STATUSES = 20  # so many may each have a commit of their own, before they wait for a batch
_PROMPT_STATUS_EVERY = 30.0  # seconds in which one more is earned

Containment = Callable[[str, str, float], AbstractContextManager[None]]  # run, watched path, now


class Saver:
    def __init__(self, store: Store, dispatcher: Dispatcher, contained: Containment) -> None:
        self._contained = contained
        self._store = store
        self._dispatcher = dispatcher
        self._unsaved: dict[str, tuple[RunRecord, int]] = {}  # with the number of changes
        self._unshown: dict[str, RunRecord] = {}  # the stored status is behind
        self._due: set[str] = set()  # to be saved with the next batch
        self._saved_outline: dict[str, object] = {}
        self._to_unload: dict[str, RunRecord] = {}
        self._prompt_statuses = float(_PROMPT_STATUSES)

    def changed(self, record: RunRecord, now: float, *, urgent: bool) -> None:
        """Save the record now or with a later batch.

        `urgent` says that a message or an action follows from the change, so both commit together.
        """
        run, path = record.run, record.run.path
        count = self._unsaved.get(path, (record, 0))[1] + 1
        cache = run.seen.cache
        size = sum(
            map(len, (cache.cursor, cache.history, cache.saved_history or b"", run.packed_gauges))
        )
        if urgent or self._saved_outline.get(path) != _outline(record):
            self.save(record, now)
            return
        self._unsaved[path], self._unshown[path] = (record, count), record
        if count * _BYTES_PER_CHANGE >= size:
            self._due.add(path)
        if self._prompt_statuses >= 1:
            self._prompt_statuses -= 1
            self._show(record, now)

    def save(self, record: RunRecord, now: float) -> None:
        path = record.run.path
        self.load(record)
        self._show(record, now)
        self.forget(path)
        self._dispatcher.changes.runs.append(record)
        if record.run.active and record.missing_since is None:
            self._saved_outline[path] = _outline(record)
        else:
            self._to_unload[path] = record

    def save_batch(self, now: float, seconds: float) -> None:
        """Save the records and statuses that have waited. It is called every so many `seconds`."""
        earned = seconds / _PROMPT_STATUS_EVERY
        self._prompt_statuses = min(_PROMPT_STATUSES, self._prompt_statuses + earned)
        for path in list(self._due):
            self.save(self._unsaved[path][0], now)
        for record in list(self._unshown.values()):
            self._show(record, now)

    def save_all(self, now: float) -> None:
        for record, _ in list(self._unsaved.values()):
            self.save(record, now)

    def load(self, record: RunRecord) -> None:
        """Bring back the history of a run that is over, until the next commit."""
        if record.unloaded:
            record.reload(self._store.record(record.run.path))
            self._to_unload[record.run.path] = record

    def snapshot_of(self, record: RunRecord) -> Snapshot | None:
        """Return the run's snapshot with its cache, and load nothing. Safe from any thread."""
        seen = record.run.seen
        if seen.cache.judged_with or not record.unloaded:
            return seen
        return self._store.snapshot(record.run.path)

    def committed(self) -> None:
        for path, record in self._to_unload.items():
            if not record.run.active and path not in self._unsaved:
                record.unload()
        self._to_unload.clear()

    def forget(self, path: str) -> None:
        self._due.discard(path)
        for table in (self._unsaved, self._unshown, self._saved_outline, self._to_unload):
            table.pop(path, None)

    def _show(self, record: RunRecord, now: float) -> None:
        run, changes = record.run, self._dispatcher.changes
        self._unshown.pop(run.path, None)
        with self._contained(run.path, record.watch, now):  # many callers save every run in turn
            changes.statuses[run.path] = None if record.missing_since else View(run).status()
            changes.shown.append(record)
            self._dispatcher.record_run_incidents(run, run.ledger.open_entries())


def _outline(record: RunRecord) -> object:
    """Return the parts of a record that are saved at once, since no file would give them again."""
    run = record.run
    entries = [
        (entry.id, entry.incident.end_step, entry.incident.fault.severity, entry.done)
        for entry in run.ledger.entries
    ]
    seen = (run.seen.ending, run.seen.process, run.seen.problem is None, run.job.slurm)
    return (
        entries,
        seen,
        run.active,
        run.ledger.finish_told,
        run.seen.revision.cache,
        record.found_as,
    )
