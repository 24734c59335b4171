"""The runs that the main loop knows, and what a scanner's report does to one."""

import hashlib
import math
from collections.abc import Iterable

import structlog
from msgspec import structs

from watcher import __version__
from watcher.config.watch_paths import name_of
from watcher.daemon import renames
from watcher.daemon.dispatcher import Dispatcher
from watcher.daemon.publishing import Publisher
from watcher.daemon.reports import RunChanged, SweepDone
from watcher.daemon.saving import Saver
from watcher.engine import actions, clock, old_logs
from watcher.engine.run import Run
from watcher.history.backlog import Backlog
from watcher.model.action import Outcome
from watcher.model.codec import pack
from watcher.model.observation import Observation
from watcher.model.rows import Memory
from watcher.rules.base import Context
from watcher.settings import Watch
from watcher.store import recovery
from watcher.store.records import Acknowledgement, DaemonState, RunRecord

MISSING_RUN_KEPT = 7 * 86400.0  # so that a folder that comes back repeats no message
_RESTING_TICK = 600.0  # for a run that is over, time changes no more than its shown state

log = structlog.get_logger()


class Runs:
    def __init__(
        self, records: list[RunRecord], dispatcher: Dispatcher, saver: Saver, state: DaemonState
    ) -> None:
        self.watches: dict[str, Watch] = {}
        self.records = {record.run.path: record for record in records}
        self.active: dict[str, Observation] = {  # read by the threads that probe
            path: record.run.seen for path, record in self.records.items() if record.run.active
        }
        self._by_inode = {record.inode: path for path, record in self.records.items()}
        self._dispatcher = dispatcher
        self._saver = saver
        self._state = state
        self._publisher = Publisher(dispatcher, saver, state)
        self.renamed_to: dict[str, str] = {}
        self._resting_until: dict[str, float] = {}
        self._backlogs: dict[str, Backlog] = {}  # of the runs that are being read in portions
        self._blind_logged: dict[str, list[str]] = {}
        for record in records:
            record.actions.keeping = None  # a restart may follow a fix, so try again

    def watched(self, path: str) -> RunRecord | None:
        """`None` if its folder is gone, or its watched path has left the config."""
        record = self.records.get(path)
        if record and record.missing_since is None and record.watch in self.watches:
            return record
        return None

    def cursors(self, runs: Iterable[str]) -> dict[str, bytes]:
        """A run with no cursor is read from its start, and so judged by today's rules."""
        rules = {path: _fingerprint(watch) for path, watch in self.watches.items()}
        records = (self.records[path] for path in runs)
        return {r.run.path: r.cursor for r in records if r.judged_with == rules[r.watch]}

    def observe(self, report: RunChanged, now: float) -> None:
        watch = self.watches[report.watch]
        if report.found.partial:
            self._backlogs.setdefault(report.path, Backlog()).add(report.found, _context(watch))
            return
        record = self.records.get(report.path) or self._renamed(report) or self._new(report)
        self._saver.load(record)
        self._resting_until.pop(report.path, None)
        self.records[report.path] = record
        is_new, returned = not record.watch, record.missing_since is not None
        record.inode, self._by_inode[report.inode] = report.inode, report.path
        run, found = record.run, report.found
        record.watch, record.found_as, record.missing_since = watch.path, report.found_as, None
        run.name = name_of(report.found_as, watch.path)
        if not is_new and report.as_it_happened and found.step != run.seen.step:
            record.known = []
        reading_since = self._state.reading_since[watch.path][1]
        is_old = old_logs.are_newly_read(None if is_new else run, found, reading_since)
        actions.before_observing(run, found, record.actions)
        run.observe(
            found,
            _context(watch),
            now,
            as_it_happened=report.as_it_happened,
            rejudging=not is_new and report.from_start,
            returned=returned,
            backlog=self._backlogs.pop(report.path, None),
        )
        record.cursor = report.cursor
        if report.from_start or not record.judged_with:
            record.judged_with = _fingerprint(watch)
        if is_new:
            since = self._state.watching_since[watch.path]
            clock.first_seen(run, watch.rules, since, now, report.process_alive)
            if watch.path in self._state.unsure:
                recovery.wake_after_loss(run, now)
        if is_old:
            old_logs.keep_quiet(run, watch.rules, now)
        if is_new and run.dormant:  # now, or the sweep would do it to thousands at once
            clock.tick(run, watch.rules, now, looked_at=now, process_alive=report.process_alive)
        else:
            clock.tick(run, watch.rules, now)
        self._log_blind_rules(run)
        self._publish(record, now, changed=True, urgent=returned)

    def has_history(self, path: str) -> bool:
        if record := self.records.get(path):
            self._saver.load(record)
        return bool(record and record.judged_with)

    def drop_history(self, path: str) -> None:
        self._saver.forget(path)
        if record := self.records.get(path):
            record.drop_history()

    def is_resting(self, path: str, now: float) -> bool:
        """Whether a sweep can pass over the run."""
        return now < self._resting_until.get(path, 0.0)

    def tick(self, record: RunRecord, report: SweepDone, began: float, now: float) -> None:
        run, rules = record.run, self.watches[record.watch].rules
        job = report.jobs.get(run.path)
        if job is None and run.active:  # no stall before a sweep has looked for its cause
            job = structs.replace(run.job, as_of=run.seen.progress_at, ending=True)
        changed = clock.tick(run, rules, now, looked_at=began, job=job)
        self._publish(record, now, changed=changed)
        if not run.active and run.problem_since is None:
            self._resting_until[run.path] = math.inf if run.ended else now + _RESTING_TICK

    def observe_memory(self, record: RunRecord, memory: tuple[Memory, ...], now: float) -> None:
        self._saver.load(record)
        record.run.observe_memory(memory, _context(self.watches[record.watch]), now)
        self._publish(record, now, changed=True)

    def acted(self, record: RunRecord, outcome: Outcome, now: float) -> None:
        if actions.note(record.run, outcome, now):
            self._publisher.action_failed(record, self.watches[record.watch], outcome.text, now)
        self._publish(record, now, changed=True, urgent=True)

    def acknowledge(self, record: RunRecord, request: Acknowledgement, now: float) -> None:
        record.run.ledger.acknowledge(request.incident, request.at, dismiss=request.dismiss)
        self._publish(record, now, changed=True, urgent=True)

    def missing(self, record: RunRecord, now: float, *, root_lost: bool) -> bool:
        """A folder that is gone is not a stall. Returns whether the run is now forgotten."""
        run = record.run
        self.active.pop(run.path, None)
        if root_lost:
            return False
        if record.missing_since is None:
            record.missing_since = now
            self._saver.save(record, now)
            self._dispatcher.stop_firing(run.path)
        if now - record.missing_since < MISSING_RUN_KEPT:
            return False
        for entry in run.ledger.open_entries():
            run.ledger.drop(entry, "the run's folder is gone", run.seen.step, now)
        self._dispatcher.record_run_incidents(run, now)
        self._forget(run.path)
        return True

    def shift(self, seconds: float, now: float) -> None:
        self._resting_until.clear()
        for record in self.records.values():
            clock.shift(record.run, seconds)
            if record.run.active:
                self._saver.save(record, now)

    def _renamed(self, report: RunChanged) -> RunRecord | None:
        """The record of this same folder under its old name."""
        record = self.records.get(self._by_inode.get(report.inode, ""))
        if not (record and report.inode and record.inode == report.inode):
            return None
        self._saver.load(record)
        if not renames.continues(record.run, report.found):
            return None
        self._dispatcher.remove_open_incidents(record.run.path, record.run.ledger)
        self._forget(record.run.path)
        self.renamed_to[record.run.path] = report.path
        record.run.path, record.missing_since = report.path, None
        return record

    def _new(self, report: RunChanged) -> RunRecord:
        record = RunRecord(run=Run(path=report.path, name=""), watch="", found_as="")
        # Trainer makes its output folder again at the next save, if that was renamed under it.
        if moved := self.records.get(self.renamed_to.pop(report.path, "")):
            self._saver.load(moved)
            if report.found.step > moved.run.seen.step and renames.continues(
                moved.run, report.found
            ):
                record.known = renames.known_incidents(moved.run)
                record.run.ledger.next_id = moved.run.ledger.next_id
                record.actions.attempts = dict(moved.actions.attempts)
        return record

    def _forget(self, path: str) -> None:
        self._by_inode.pop(self.records.pop(path).inode, None)
        self.active.pop(path, None)
        self._blind_logged.pop(path, None)
        self._resting_until.pop(path, None)
        self._backlogs.pop(path, None)
        self._saver.forget(path)
        self._dispatcher.stop_firing(path)
        self._dispatcher.changes.forgotten.append(path)
        self._dispatcher.changes.statuses[path] = None

    def _publish(
        self, record: RunRecord, now: float, *, changed: bool, urgent: bool = False
    ) -> None:
        run, watch = record.run, self.watches[record.watch]
        if run.active:
            self.active[run.path] = run.seen
        else:
            self.active.pop(run.path, None)
        self._publisher.publish(record, watch, now, changed=changed, urgent=urgent)

    def _log_blind_rules(self, run: Run) -> None:
        logged = self._blind_logged.get(run.path)
        if run.active and logged != list(run.blind):
            self._blind_logged[run.path] = list(run.blind)
            notes = {"notes": run.seen.notes} if run.seen.notes else {}
            log.info("watching", run=run.path, step=run.seen.step, blind=run.blind, **notes)


def _context(watch: Watch) -> Context:
    return Context(rules=watch.rules, custom_rules=watch.custom_rules)


def _fingerprint(watch: Watch) -> str:
    return hashlib.sha256(
        pack((__version__, watch.rules, watch.custom_rules, watch.layout))
    ).hexdigest()[:16]
