"""Starts the scanners, and passes each report and each tick to the part that it concerns."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import structlog
from msgspec.structs import replace

from watcher.actions.runner import Runner
from watcher.config.watch_paths import watch_for
from watcher.daemon.dispatcher import Dispatcher
from watcher.daemon.health import WRITTEN_EVERY, HealthCheck
from watcher.daemon.host import Host
from watcher.daemon.host_incidents import HostIncidents
from watcher.daemon.internal_errors import InternalErrors
from watcher.daemon.prober import Prober
from watcher.daemon.reports import Inbox, RunChanged, ScanDone, ScanReport
from watcher.daemon.roots import Root, drop_unwatched
from watcher.daemon.runs import Runs
from watcher.daemon.saving import Saver
from watcher.daemon.scanner.context import ScanContext
from watcher.daemon.scanner.thread import Scanner
from watcher.jobs.probes.host import Readings
from watcher.model.action import Outcome
from watcher.model.clock import Clock
from watcher.model.incident import ACTION, STATE
from watcher.model.message import Message
from watcher.settings import Settings, Watch
from watcher.store.store import Store

_FILE_TIME_LAG = 0.05  # file times come from a coarser clock
_FASTEST_BATCH = 5.0  # of statuses; the slowest is that of the health, whose commit it then shares
_RETRY_DISK_EVERY = 5.0
_RECORDS_PER_COMMIT = 200  # a larger one would lock readers out, and hold every history in memory
_TIDY_EVERY = 3600.0
_LAST_ACTIONS = 5.0  # seconds that a stop waits for the actions that have started

log = structlog.get_logger()


class Coordinator:
    def __init__(
        self,
        store: Store,
        settings: Settings,
        inbox: Inbox,
        clock: Clock,
        show: Callable[[Message], None] | None,
    ) -> None:
        self.dispatcher = Dispatcher(store, settings, show)
        self._store = store
        self._inbox = inbox
        self._clock = clock
        was_lost = bool(store.database.losses)
        self._state = store.daemon_state()
        if was_lost:
            self._state.unsure = [watch.path for watch in settings.watch]
        self._runner = Runner(store, settings, inbox.put)
        self._saver = Saver(store, self.dispatcher, self._contained)
        self.runs = Runs(store.records(unload=True), self.dispatcher, self._saver, self._state)
        store.drop_damaged_history()
        self._host_incidents = HostIncidents(self._state, self.dispatcher)
        self._errors = InternalErrors(self._host_incidents, clock)
        self._host = Host(self.dispatcher.host, self._host_incidents)
        self._roots: dict[str, Root] = {}
        self._scanners: dict[str, Scanner] = {}
        self._prober: Prober | None = None
        self._health = HealthCheck(store, self.dispatcher, self._host_incidents, clock.time())
        self._last: dict[str, float] = {}
        self._new_messages = False  # from a commit that the loop did not make

    def start(self, settings: Settings, now: float) -> None:
        """Watch what the settings name, in place of all that was watched before.

        Scanners start from the runs' snapshots, so a reload is as safe as a restart.
        """
        self._stop_looking()
        state, records, active = self._state, self.runs.records, self.runs.active
        self.dispatcher.settings = self._runner.settings = settings
        paths = {watch.path for watch in settings.watch}
        for table in (state.watching_since, state.reading_since, state.roots):
            for path in table.keys() - paths:
                del table[path]
        self.dispatcher.changes.daemon_state = state
        drop_unwatched(paths, self._host_incidents, now)
        self.runs.watches, self._roots, self._scanners, self._last = {}, {}, {}, {}
        self._shared = ScanContext(
            watches=[],
            interval=settings.scan_interval,
            inbox=self._inbox,
            clock=self._clock,
            snapshot_of=self.runs.snapshot_of,
            active=active,
            slurm_jobs={path: job for path in active if (job := records[path].run.job.slurm)},
        )
        self._start_scanners(settings.watch, now)
        self._prober = Prober(active, settings.scan_interval, self._inbox)
        self._prober.start()
        for notice in self._store.take_notices():
            self._host_incidents.notify(notice.rule, notice.headline, notice.summary, now)
        self._runner.wake()

    def add_watch(self, watch: Watch, now: float) -> None:
        """Watch one more path, and leave the others as they are."""
        if watch.path not in self._scanners:
            settings = self.dispatcher.settings
            settings = replace(settings, watch=(*settings.watch, watch))
            self.dispatcher.settings = self._runner.settings = settings
            self._start_scanners([watch], now)

    def _start_scanners(self, watches: Sequence[Watch], now: float) -> None:
        state, shared, since = self._state, self._shared, now - _FILE_TIME_LAG
        shared.watches += watches
        added = {watch.path: watch for watch in watches}
        self.runs.watches |= added
        claims = {
            path: record.watch
            for path, record in self.runs.records.items()
            if record.watch in added
            # No file call here, where it could hang. A claim that this misses costs one more read.
            and (owner := watch_for(record.found_as, shared.watches, is_link=lambda _: False))
            and owner.path == record.watch
        }
        shared.claims |= claims
        for path, watch in added.items():
            state.watching_since.setdefault(path, since)
            if path not in state.reading_since or state.reading_since[path][0] != watch.layout.logs:
                state.reading_since[path] = (watch.layout.logs, since)
            root = Root(watch, state.roots.setdefault(path, {}), shared.interval, self._clock)
            self._roots[path], self._scanners[path] = root, Scanner(root, shared)
            self._scanners[path].start()
        self.dispatcher.changes.daemon_state = state

    def look_now(self) -> None:
        for scanner in self._scanners.values():
            scanner.look_now()

    @property
    def is_looking(self) -> bool:
        return any(scanner.is_looking for scanner in self._scanners.values())

    def stop(self) -> None:
        """Stop the threads. Commit afterwards, so that the last outcomes are stored."""
        self._stop_looking()
        self._runner.stop(_LAST_ACTIONS)
        while not self._inbox.empty():
            if isinstance(report := self._inbox.get(), Outcome):
                self._acted(report, self._clock.time())
        self._saver.save_all(self._clock.time())

    def _stop_looking(self) -> None:
        for thread in filter(None, (*self._scanners.values(), self._prober)):
            thread.stop()

    def take(self, report: ScanReport | Readings | Outcome, now: float) -> None:
        if isinstance(report, Readings):
            self._observe_memory(report, now)
        elif isinstance(report, Outcome):
            self._acted(report, now)
        elif report.taken():
            self._roots[report.report.watch].heard_at = self._clock.monotonic()
            if isinstance(report.report, RunChanged):
                self._run_changed(report.report, now)
            else:
                self._scan_done(report.report, now)

    def shift(self, seconds: float) -> None:
        self.runs.shift(seconds, self._clock.time())
        self._host_incidents.shift(seconds)
        self._last = {}

    def discount_pause(self) -> None:
        """Excuse the scanners' silence, since the whole process was held up."""
        for root in self._roots.values():
            root.heard_at = self._clock.monotonic()

    def tick(self, now: float, *, at_once: bool = False) -> None:
        """Make the checks that go by the clock. `at_once` also stores what would await a batch."""
        database, settings = self._store.database, self.dispatcher.settings
        self._store.guard()
        if database.unwritable and self._due("disk", _RETRY_DISK_EVERY):
            database.return_to_disk()
        if database.losses:
            losses = dict.fromkeys(database.losses.pop(0) for _ in range(len(database.losses)))
            self._host_incidents.notify(STATE, "stored state was damaged", " ".join(losses), now)
            self._store_everything(now)
        every = min(max(settings.scan_interval, _FASTEST_BATCH), WRITTEN_EVERY)
        if self._due("batch", every) or at_once:
            self._saver.save_batch(now, every)
        for request in self._store.acknowledgements():
            self.dispatcher.changes.acknowledgements_done.append(request.id)
            self._host_incidents.acknowledge(request)
            if record := self.runs.watched(request.run):
                with self._contained(request.run, record.watch, now):
                    self.runs.acknowledge(record, request, now)
        if self._due("tidy", _TIDY_EVERY):
            self._store.tidy([each.name for each in settings.destinations], now)
            for record in list(self.runs.records.values()):
                if record.watch not in self.runs.watches:
                    self.runs.missing(record, now, root_lost=False)
        for root in self._roots.values():
            root.judge(self.runs.records.values(), self._host_incidents, now)
        if all(root.scanned_at for root in self._roots.values()):
            self._errors.resolve(3 * max(settings.scan_interval, 1), self._is_judged, now)
        write = self._due("health", WRITTEN_EVERY) or at_once
        self._health.update(self._roots.values(), now, write=write)
        self._host_incidents.publish(self.runs.watches, now)

    def summary(self) -> str:
        runs, problems = len(self.runs.active), self._health.problems
        return f"Watching {runs} {'run' if runs == 1 else 'runs'} in progress. {' '.join(problems)}"

    def commit(self) -> bool:
        """Store all changes, and return whether there are new messages."""
        new_actions = bool(self.dispatcher.changes.actions)
        new_messages, self._new_messages = self.dispatcher.commit() or self._new_messages, False
        self._saver.committed()
        if new_actions:
            self._runner.wake()
        return new_messages

    def _store_everything(self, now: float) -> None:
        self._last.pop("health", None)
        self.dispatcher.changes.daemon_state = self._state
        for path, record in self.runs.records.items():
            if record.unloaded and self._store.record(path):
                continue
            self._saver.save(record, now)
            if not record.run.seen.cache.judged_with and record.watch in self._scanners:
                self._scanners[record.watch].read_again(path)

    def _acted(self, outcome: Outcome, now: float) -> None:
        self.dispatcher.changes.actions_done.append(outcome.id)
        if not outcome.text:
            return
        path = self.runs.renamed_to.get(outcome.action.run, outcome.action.run)
        (log.warning if outcome.failed else log.info)("action", run=path, outcome=outcome.text)
        if record := self.runs.watched(path):
            with self._contained(path, record.watch, now):
                self.runs.acted(record, outcome, now)
        elif outcome.failed and outcome.action.entry:
            self._host_incidents.notify(ACTION, "action failed", outcome.text, now, path)

    def _run_changed(self, report: RunChanged, now: float) -> None:
        with self._contained(report.path, report.watch, now):
            self.runs.observe(report, now)

    def _scan_done(self, report: ScanDone, now: float) -> None:
        watch, root = report.watch, self._roots[report.watch]
        records = [each for each in self.runs.records.values() if each.watch == watch]
        known = dict(root.known)
        root.scanned(report, records, self._host_incidents, now)
        if root.known != known:
            self.dispatcher.changes.daemon_state = self._state
        began = now - (self._clock.monotonic() - report.began)
        for record in records:
            path = record.run.path
            if path in report.runs:
                if not (self.runs.is_resting(path, now) or path in report.unread):
                    with self._contained(path, watch, now):
                        self.runs.tick(record, report, began, now)
            elif self.runs.missing(record, now, root_lost=root.hides(record)):
                self._scanners[watch].read_again(path)
            if len(self.dispatcher.changes.runs) >= _RECORDS_PER_COMMIT:
                self._new_messages = self.commit()
        if watch in self._state.unsure and not (root.lost or report.unread):
            self._state.unsure.remove(watch)
            self.dispatcher.changes.daemon_state = self._state
        # A run that cannot be measured just now still saves where it did.
        root.disks = {p: d for p, d in root.disks.items() if self.runs.watched(p)} | report.disks
        self._measure_disks(now)

    def _measure_disks(self, now: float) -> None:
        writers = [
            (record.run, self.runs.watches[record.watch], disk)
            for root in self._roots.values()
            for path, disk in root.disks.items()
            if (record := self.runs.watched(path)) and record.run.active
        ]
        complete = all(each.scanned_at and not each.lost for each in self._roots.values())
        with self._errors.contained("disk space", now):
            self._host.measure_disks(writers, now, complete=complete)

    def _observe_memory(self, readings: Readings, now: float) -> None:
        for path, memory in readings.by_run.items():
            if record := self.runs.watched(path):
                with self._contained(path, record.watch, now):
                    self.runs.observe_memory(record, memory, now)
        if all(root.scanned_at for root in self._roots.values()):
            with self._errors.contained(f"memory on {self.dispatcher.host}", now):
                self._host.observe_memory(readings.host, self.dispatcher.settings.rules, now)

    def _is_judged(self, path: str) -> bool:
        record = self.runs.watched(path)
        return not record or record.unloaded or bool(record.run.seen.cache.judged_with)

    @contextmanager
    def _contained(self, path: str, watch: str, now: float) -> Iterator[None]:
        """Keep an error within its run, which is read anew before the error is reported."""
        try:
            yield
        except Exception as error:
            self.runs.drop_cache(path)  # which may be the cause
            if self._errors.failed(path, error, now, retry=True) and watch in self._scanners:
                self._scanners[watch].read_again(path)

    def _due(self, task: str, every: float) -> bool:
        monotonic = self._clock.monotonic()
        if task in self._last and monotonic - self._last[task] < every:
            return False
        self._last[task] = monotonic
        return True
