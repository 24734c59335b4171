"""Reads the runs whose files a scanner has found changed, and reports their snapshots."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from weakref import WeakValueDictionary

import structlog
from msgspec import Struct
from msgspec.structs import replace

from watcher.checkpoints.weights.verifier import Verifier, is_in_progress
from watcher.daemon.reports import RunChanged
from watcher.daemon.scanner.context import ScanContext
from watcher.files.run_files import RunFiles
from watcher.history.read import fingerprint, read
from watcher.jobs.tracker import Jobs
from watcher.model.snapshot import Revision, Snapshot
from watcher.scan.schedule import Look, Schedule
from watcher.settings import Watch

_LONG_FILES = 4 * 1024**2  # bytes; a read of more goes on beside the scanner, if it takes long
_PATIENCE = 0.05
_LONG_READS = 4  # at a time, of those that begin at a run's first row

log = structlog.get_logger()


class _Read(Struct):
    """One read of one run, which may go on in a thread of its own."""

    files: RunFiles
    inode: int
    earlier: Snapshot | None
    verifier: Verifier
    snapshot: Snapshot | None = None


class Reads:
    """Belongs to the scanner's thread, which a long read never holds up."""

    def __init__(
        self,
        watch: Watch,
        shared: ScanContext,
        schedule: Schedule,
        jobs: Jobs,
        report: Callable[[RunChanged], None],
        in_scanner: Callable[[Callable[[], None]], None],
    ) -> None:
        """`in_scanner` takes a function from any thread, and has the scanner's thread call it."""
        self._watch, self._shared, self._schedule, self._jobs = watch, shared, schedule, jobs
        self._report, self._in_scanner = report, in_scanner
        self.under_way: dict[str, _Read] = {}  # the long ones
        self._digests: dict[str, int] = {}  # of each run's files, when it was last read
        self._on_their_way: WeakValueDictionary[str, Snapshot] = WeakValueDictionary()
        self._verifiers: dict[str, Verifier] = {}  # of the recent runs

    def read(self, files: RunFiles, inode: int, *, even_if_same: bool) -> None:
        """Read the run and report it, unless its files are as they were at the last read."""
        run = files.run
        if self._digests.get(run) == hash(files) and not even_if_same:
            return
        earlier = self._on_their_way.get(run) or self._shared.snapshot_of(run)
        reading = _Read(files, inode, earlier, self._verifiers.get(run) or Verifier(waits=True))
        size = max((each.stamp[1] for each in files.states), default=0)
        if size + sum(each.stamp[1] for each in files.logs) < _LONG_FILES:
            self._carry_out(reading)
        elif len(self.under_way) >= _LONG_READS and not self._has_cache(earlier):
            self._schedule.add(Look.LONG_READ, run, -(files.activity_at or 0.0))
            return
        else:
            thread = threading.Thread(
                target=self._carry_out_beside, args=[reading], name="reader", daemon=True
            )
            thread.start()
            thread.join(_PATIENCE)
        if reading.snapshot:
            self._finish(reading, reading.snapshot)
        else:
            self.under_way[run] = reading

    def have_weights_changed(self, run: str) -> bool:
        """List the run's young checkpoints again, which costs far less than a read."""
        verifier = self._verifiers.get(run)
        if verifier is None:
            return False
        with suppress(Exception):  # the read meets the same error, and reports it
            if not verifier.recheck(self._shared.clock.time()):
                self._plan_verifying(run, verifier, Look.WEIGHTS)
                return False
        return True

    def is_recent(self, run: str) -> bool:
        """Return whether the run's last read found it in progress, or only just ended."""
        return run in self._verifiers

    def start_over(self, run: str) -> None:
        """Read the run again from what the main loop has of it, and drop any read under way."""
        self._on_their_way.pop(run, None)
        self.under_way.pop(run, None)
        self._schedule.add(Look.READ, run)

    def forget(self, run: str) -> None:
        for table in (self._digests, self.under_way, self._verifiers):
            table.pop(run, None)

    def _has_cache(self, earlier: Snapshot | None) -> bool:
        return earlier is not None and earlier.cache.judged_with == fingerprint(self._watch)

    def _carry_out(self, reading: _Read) -> None:
        files, earlier, now = reading.files, reading.earlier, self._shared.clock.time()
        try:
            reading.snapshot = read(files, self._watch, earlier, reading.verifier, now=now)
        except Exception as error:  # a bug in a reader must cost only this run
            log.exception("could not read a run", run=files.run)
            problem = f"reading {files.run} raised {type(error).__name__}: {error}"
            earlier = earlier or Snapshot(revision=Revision(cache=-1))
            reading.snapshot = replace(earlier, problem=problem, saving=False)

    def _carry_out_beside(self, reading: _Read) -> None:
        self._carry_out(reading)
        self._in_scanner(partial(self._finish_late, reading))

    def _finish_late(self, reading: _Read) -> None:
        run = reading.files.run
        if self.under_way.get(run) is reading and reading.snapshot:
            del self.under_way[run]
            self._finish(reading, reading.snapshot)
            self._schedule.add(Look.INSPECT, run)  # its events went unheeded meanwhile
        for waiting in self._schedule.take(Look.LONG_READ, _LONG_READS - len(self.under_way)):
            self._schedule.add(Look.READ, waiting)

    def _finish(self, reading: _Read, found: Snapshot) -> None:
        files, verifier, schedule = reading.files, reading.verifier, self._schedule
        run, failed = files.run, bool(found.problem and not found.saving)
        schedule.was_read(run, failed=failed, is_same=self._digests.get(run) == hash(files))
        self._digests[run], self._on_their_way[run] = hash(files), found
        job, ask_again_in = self._jobs.after_read(run, found)
        for seconds in (found.look_again_in, ask_again_in):
            if seconds is not None:
                schedule.add_in(Look.READ, run, seconds)
        # After the end, the job's output may also show that the last save failed.
        self._plan_verifying(run, verifier, Look.READ if found.ended else Look.WEIGHTS)
        if verifier.due_at or is_in_progress(found, self._shared.clock.time()):
            self._verifiers[run] = verifier
        else:
            self._verifiers.pop(run, None)
        self._report(
            RunChanged(
                watch=self._watch.path,
                path=run,
                found_as=files.found_as,
                inode=reading.inode,
                snapshot=found,
                job=job,
            )
        )

    def _plan_verifying(self, run: str, verifier: Verifier, look: Look) -> None:
        if due_at := verifier.due_at:
            self._schedule.add_in(look, run, due_at - self._shared.clock.time())
