"""The runs that the main loop knows. It hands each piece of evidence to `step`."""

import math

import structlog
from msgspec import structs

from watcher.config.watch_paths import name_of
from watcher.daemon.dispatcher import Dispatcher
from watcher.daemon.publishing import Publisher
from watcher.daemon.reports import RunChanged, ScanDone
from watcher.daemon.saving import Saver
from watcher.engine import actions
from watcher.engine.change import is_same_run
from watcher.engine.run import Copies, Run
from watcher.engine.step import Inputs, shift
from watcher.model.action import Outcome
from watcher.model.restart import JobAction, Launch
from watcher.model.rows import Memory
from watcher.model.snapshot import Cache, Snapshot
from watcher.scan.job_output import ROUNDING
from watcher.settings import Watch
from watcher.store.records import Acknowledgement, DaemonState, RunRecord

MISSING_RUN_KEPT = 7 * 86400.0  # so that a folder that comes back repeats no message
_JUST_GONE = 60.0
_RESTING_TICK = 600.0  # for a run that is over, time changes no more than its shown state

log = structlog.get_logger()


class Runs:
    def __init__(
        self, records: list[RunRecord], dispatcher: Dispatcher, saver: Saver, state: DaemonState
    ) -> None:
        self.watches: dict[str, Watch] = {}
        self.records = {record.run.path: record for record in records}
        self.active: dict[str, Snapshot] = {  # read by the threads that probe
            path: record.run.seen for path, record in self.records.items() if record.run.active
        }
        self._by_inode = {record.inode: path for path, record in self.records.items()}
        self._dispatcher = dispatcher
        self._saver = saver
        self._publisher = Publisher(dispatcher, saver, state)
        self.renamed_to: dict[str, str] = {}
        self._resting_until: dict[str, float] = {}
        self._blind_logged: dict[str, list[str]] = {}
        self._launches: dict[str, Launch] = {}  # of `watcher run`, by the path of the run
        for record in records:
            record.run.actions.copies = Copies()  # a restart may follow a fix, so try again

    def watched(self, path: str) -> RunRecord | None:
        """Return the run's record, unless its folder is gone or its path is no longer watched."""
        record = self.records.get(path)
        if record and record.missing_since is None and record.watch in self.watches:
            return record
        return None

    def snapshot_of(self, path: str) -> Snapshot | None:
        """Return the run's latest snapshot, with its cache. Safe from any thread."""
        record = self.records.get(path)
        return self._saver.snapshot_of(record) if record else None

    def observe(self, report: RunChanged, now: float) -> None:
        record = self.records.get(report.path) or self._renamed(report) or self._new(report, now)
        run, returned = record.run, record.missing_since is not None
        self.records[report.path] = record
        self._resting_until.pop(report.path, None)
        record.inode, self._by_inode[report.inode] = report.inode, report.path
        record.watch, record.found_as, record.missing_since = report.watch, report.found_as, None
        run.name = name_of(report.found_as, report.watch)
        run.high_water.returned |= returned
        inputs = Inputs(snapshot=report.snapshot, job=report.job)
        self._step(record, inputs, now, urgent=returned)
        self._log_blind_rules(run)

    def drop_cache(self, path: str) -> None:
        """Have the run read from its start the next time."""
        self._saver.forget(path)
        if record := self.records.get(path):
            record.run.seen = structs.replace(record.run.seen, cache=Cache())
            record.run.packed_gauges, record.unloaded = b"", False

    def is_resting(self, path: str, now: float) -> bool:
        """Return whether a scan can pass over the run, since it is over."""
        return now < self._resting_until.get(path, 0.0)

    def tick(self, record: RunRecord, report: ScanDone, began: float, now: float) -> None:
        run = record.run
        job = report.jobs.get(run.path)
        if job is None and run.active:  # no stall before a scan has looked for its cause
            job = structs.replace(run.job, as_of=run.seen.progress_at, state="ending")
        self._step(record, Inputs(job=job, looked_at=began), now)
        if not run.active and run.problem_since is None:
            self._resting_until[run.path] = math.inf if run.ended else now + _RESTING_TICK

    def observe_memory(self, record: RunRecord, memory: tuple[Memory, ...], now: float) -> None:
        self._step(record, Inputs(memory=memory), now)

    def acted(self, record: RunRecord, outcome: Outcome, now: float) -> None:
        if fault := actions.note(record.run, outcome):
            self._publisher.action_failed(record, self.watches[record.watch], fault, now)
        self._step(record, Inputs(changed=True), now, urgent=True)

    def acknowledge(self, record: RunRecord, request: Acknowledgement, now: float) -> None:
        record.run.ledger.acknowledge(request.incident, request.at, dismiss=request.dismiss)
        self._step(record, Inputs(changed=True), now, urgent=True)

    def follow(self, path: str, launch: Launch, now: float) -> None:
        """Judge a run with what `watcher run` knows of its launch, from now on."""
        if launch != self._launches.get(path):
            self._launches[path] = launch
            if record := self.watched(path):
                self._step(record, Inputs(changed=True), now)

    def unfollow(self, path: str, launch: Launch, now: float) -> None:
        """Judge a run with its launch for the last time, since the command has left it behind."""
        self.follow(path, launch, now)
        del self._launches[path]

    def follow_command(self, command: Run, watch: Watch, launch: Launch, now: float) -> None:
        """Judge the launch of a command that has no folder."""
        record = RunRecord(run=command, watch=watch.path, found_as=command.path)
        self._publisher.step(record, watch, Inputs(launch=launch, changed=True), now, urgent=True)

    def take_job_action(self) -> JobAction | None:
        """Return what is to be done to the child process, once."""
        action, self._publisher.job_action = self._publisher.job_action, None
        return action

    def missing(self, record: RunRecord, now: float, *, root_lost: bool) -> bool:
        """Note that a folder is gone, which is no stall. Returns whether its run is forgotten."""
        run = record.run
        self.active.pop(run.path, None)
        run.followed = False
        if root_lost:
            return False
        if record.missing_since is None:
            record.missing_since = now
            self._saver.save(record, now)
            self._dispatcher.stop_firing(run.path)
        if now - record.missing_since < MISSING_RUN_KEPT:
            return False
        for entry in (still_open := run.ledger.open_entries()):
            run.ledger.drop(entry, "the run's folder is gone", run.seen.step, now)
        self._dispatcher.record_run_incidents(run, still_open)
        self._forget(run.path)
        return True

    def shift(self, seconds: float, now: float) -> None:
        self._resting_until.clear()
        for record in self.records.values():
            shift(record.run, seconds)
            if record.run.active:
                self._saver.save(record, now)

    def _renamed(self, report: RunChanged) -> RunRecord | None:
        """Return the record of this same folder under its old name, moved to the new one."""
        record = self.records.get(self._by_inode.get(report.inode, ""))
        if not (record and report.inode and record.inode == report.inode):
            return None
        self._saver.load(record)
        if not is_same_run(record.run.seen, report.snapshot):
            return None
        self._dispatcher.remove_open_incidents(record.run.path, record.run.ledger)
        self._forget(record.run.path)
        self.renamed_to[record.run.path] = report.path
        record.run.path, record.run.followed, record.missing_since = report.path, False, None
        return record

    def _new(self, report: RunChanged, now: float) -> RunRecord:
        record = RunRecord(run=Run(path=report.path, name=""), watch="", found_as="")
        # Trainer makes its output folder again at the next save, if that was renamed under it.
        if moved := self.records.get(self.renamed_to.pop(report.path, "")):
            before, found = moved.run.seen, report.snapshot
            if found.step > before.step and is_same_run(before, found):
                record.run.ledger = moved.run.ledger.successor()
                record.run.actions.attempts = dict(moved.run.actions.attempts)
        elif printed := self._printed_by(report, now):
            ledger = record.run.ledger = printed.ledger.successor()
            ledger.known = [structs.replace(each, step=None) for each in ledger.known]
        return record

    def _printed_by(self, report: RunChanged, now: float) -> Run | None:
        """Return the run made of this new run's printed output, if that has told of its faults.

        Until its first save, a job may show nowhere but in a file such as `slurm-7.out`.
        """
        found = report.snapshot
        first = found.judgement.first_loss
        if found.is_printed or not (first and found.judgement.incidents):
            return None
        for record in self.records.values():
            seen = record.run.seen
            if seen.is_printed and record.watch == report.watch and not record.run.dormant:
                is_present = now - (record.missing_since or now) < _JUST_GONE
                printed = seen.judgement.first_loss
                if is_present and printed and math.isclose(printed[1], first[1], rel_tol=ROUNDING):
                    self._saver.load(record)
                    return record.run
        return None

    def _forget(self, path: str) -> None:
        self._by_inode.pop(self.records.pop(path).inode, None)
        self.active.pop(path, None)
        self._blind_logged.pop(path, None)
        self._resting_until.pop(path, None)
        self._saver.forget(path)
        self._dispatcher.stop_firing(path)
        self._dispatcher.changes.forgotten.append(path)
        self._dispatcher.changes.statuses[path] = None

    def _step(self, record: RunRecord, inputs: Inputs, now: float, *, urgent: bool = False) -> None:
        run = record.run
        inputs = structs.replace(inputs, launch=self._launches.get(run.path))
        self._publisher.step(record, self.watches[record.watch], inputs, now, urgent=urgent)
        if run.active:
            self.active[run.path] = run.seen
        else:
            self.active.pop(run.path, None)

    def _log_blind_rules(self, run: Run) -> None:
        logged = self._blind_logged.get(run.path)
        if run.active and logged != list(run.blind):
            self._blind_logged[run.path] = list(run.blind)
            notes = {"notes": run.seen.notes} if run.seen.notes else {}
            log.info("watching", run=run.path, step=run.seen.step, blind=run.blind, **notes)
