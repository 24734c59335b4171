"""Reads the runs whose files a scanner has found changed, and reports their snapshots."""

import threading
from collections.abc import Callable
from weakref import WeakValueDictionary

import structlog
from msgspec.structs import replace

from watcher.checkpoints.weights.verifier import Verifier, is_in_progress
from watcher.daemon.reports import RunChanged
from watcher.files.run_files import RunFiles
from watcher.history.read import read
from watcher.jobs.tracker import Jobs
from watcher.model.clock import Clock
from watcher.model.observation import Observation, Revision
from watcher.settings import Watch

_FIRST_RETRY, _LAST_RETRY = 0.05, 60.0
_LONG_LOGS = 4 * 1024**2  # bytes; a read of more goes on beside the scanner, if it takes long
_PATIENCE = 0.05

log = structlog.get_logger()


class _Read(threading.Thread):
    """One read of one run. Call `run` for a short one, and `start` for one that may be long."""

    def __init__(
        self,
        files: RunFiles,
        inode: int,
        watch: Watch,
        earlier: Observation | None,
        verifier: Verifier,
    ) -> None:
        super().__init__(name="reader", daemon=True)
        self.files, self.inode, self.verifier = files, inode, verifier
        self._watch, self._earlier = watch, earlier

    def run(self) -> None:
        try:
            self.snapshot = read(self.files, self._watch, self._earlier, self.verifier)
        except Exception as error:  # a bug in a reader must cost only this run
            log.exception("could not read a run", run=self.files.run)
            problem = f"reading {self.files.run} raised {type(error).__name__}: {error}"
            earlier = self._earlier or Observation(revision=Revision(cache=-1))
            self.snapshot = replace(earlier, problem=problem, saving=False)


class Reads:
    def __init__(
        self,
        watch: Watch,
        snapshot_of: Callable[[str], Observation | None],
        jobs: Jobs,
        clock: Clock,
        report: Callable[[RunChanged], None],
    ) -> None:
        """`snapshot_of` gives the latest snapshot of a run that the main loop has taken in."""
        self._watch, self._snapshot_of = watch, snapshot_of
        self._jobs, self._clock, self._report = jobs, clock, report
        self.digests: dict[str, int] = {}  # of each run's files, when it was last read
        self.under_way: dict[str, _Read] = {}  # the long ones
        self._on_their_way: WeakValueDictionary[str, Observation] = WeakValueDictionary()
        self._retries: dict[str, tuple[float, float]] = {}  # run: when, and the wait before that
        self._verifiers: dict[str, Verifier] = {}

    def next_at(self) -> float | None:
        if self.under_way:
            return self._clock.monotonic() + _PATIENCE
        return min((at for at, _ in self._retries.values()), default=None)

    def due(self) -> list[str]:
        """Return the runs to read again even if their files are the same."""
        now = self._clock.monotonic()
        return [run for run, (at, _) in self._retries.items() if at <= now]

    def start_over(self, run: str) -> None:
        self._on_their_way.pop(run, None)
        self.under_way.pop(run, None)
        self._retries[run] = (0.0, _LAST_RETRY)

    def give_up(self, run: str) -> None:
        self._retries.pop(run, None)

    def forget(self, run: str) -> None:
        for table in (self.digests, self.under_way, self._retries, self._verifiers):
            table.pop(run, None)

    def read(self, files: RunFiles, inode: int) -> Observation | None:
        """Read the run and report it. Returns `None` if there was no need, or it takes long."""
        run = files.run
        at, _ = self._retries.get(run, (float("inf"), None))
        is_same = self.digests.get(run) == hash(files)
        if run in self.under_way or (is_same and at > self._clock.monotonic()):
            return None
        earlier = self._on_their_way.get(run) or self._snapshot_of(run)
        verifier = self._verifiers.pop(run, None) or Verifier(waits=True)
        reading = _Read(files, inode, self._watch, earlier, verifier)
        if sum(each.stamp[1] for each in files.logs) < _LONG_LOGS:
            reading.run()
            return self._finish(reading)
        reading.start()
        reading.join(_PATIENCE)
        if not reading.is_alive():
            return self._finish(reading)
        self.under_way[run] = reading
        return None

    def read_on(self) -> str | None:
        """Report one long read that has ended, and return its run."""
        for run, reading in self.under_way.items():
            if not reading.is_alive():
                self._finish(self.under_way.pop(run))
                return run
        return None

    def _finish(self, reading: _Read) -> Observation:
        run, found = reading.files.run, reading.snapshot
        _, last_wait = self._retries.pop(run, (None, None))
        is_same = self.digests.get(run) == hash(reading.files)
        self.digests[run], self._on_their_way[run] = hash(reading.files), found
        job = self._jobs.after_read(run, found)
        self._plan_retry(run, found, last_wait if is_same else None)
        if found.look_again_in is not None or is_in_progress(found):
            self._verifiers[run] = reading.verifier
        self._report(
            RunChanged(
                watch=self._watch.path,
                path=run,
                found_as=reading.files.found_as,
                inode=reading.inode,
                snapshot=found,
                job=job,
            )
        )
        return found

    def _plan_retry(self, run: str, found: Observation, last_wait: float | None) -> None:
        waits = [] if found.look_again_in is None else [found.look_again_in]
        wait = min(2 * last_wait, _LAST_RETRY) if last_wait else _FIRST_RETRY
        if found.problem and not found.saving:  # likely a write in progress; its end may be silent
            waits.append(wait)
        if waits:
            self._retries[run] = (self._clock.monotonic() + min(waits), wait)
