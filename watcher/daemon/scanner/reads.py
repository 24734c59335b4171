"""Reads the runs whose files a scanner has found changed, and reports what they hold."""

import time
from collections.abc import Callable, Iterator

import structlog
from msgspec import Struct

from watcher.checkpoints.weights.verifier import Verifier, is_in_progress
from watcher.daemon.reports import RunChanged
from watcher.files.run_files import RunFiles
from watcher.frameworks.trainer.endings import failed_last_save
from watcher.history.run_reader import Cursor, read_in_portions
from watcher.jobs.probes.host import Probes
from watcher.model.codec import pack, unpack
from watcher.model.observation import Ending, Observation
from watcher.rules import bad_checkpoint
from watcher.settings import Watch

_FIRST_RETRY, _LAST_RETRY = 0.05, 60.0

log = structlog.get_logger()


class _Read(Struct):
    files: RunFiles
    inode: int
    portions: Iterator[tuple[Observation, Cursor]]
    from_start: bool
    last_wait: float | None  # if these same files were tried before


class Reads:
    def __init__(
        self,
        watch: Watch,
        cursors: dict[str, bytes],
        probes: Probes,
        report: Callable[[RunChanged], None],
    ) -> None:
        self._watch = watch
        self._cursors = cursors
        self._probes = probes
        self._report = report
        self.digests: dict[str, int] = {}  # of each run's files, when it was last read to its end
        self.under_way: dict[str, _Read] = {}  # the long ones
        self._retries: dict[str, tuple[float, float]] = {}  # run: when, and the wait before that
        self._verifiers: dict[str, Verifier] = {}

    def next_at(self) -> float | None:
        if self.under_way:
            return 0.0
        return min((at for at, _ in self._retries.values()), default=None)

    def due(self) -> list[str]:
        """The runs to read again even if their files are the same."""
        now = time.monotonic()
        return [run for run, (at, _) in self._retries.items() if at <= now]

    def start_over(self, run: str) -> None:
        self._cursors.pop(run, None)
        self.under_way.pop(run, None)
        self._retries[run] = (0.0, _LAST_RETRY)

    def give_up(self, run: str) -> None:
        self._retries.pop(run, None)

    def forget(self, run: str) -> None:
        for table in (self.digests, self.under_way, self._retries, self._verifiers):
            table.pop(run, None)

    def read(self, files: RunFiles, inode: int) -> Observation | None:
        """`None` if there was no need. Of a long read, only the first portion."""
        run = files.run
        at, wait = self._retries.get(run, (float("inf"), None))
        is_same = self.digests.get(run) == hash(files)
        if run in self.under_way or (is_same and at > time.monotonic()):
            return None
        self._retries.pop(run, None)
        try:
            cursor = unpack(self._cursors[run], Cursor)
        except (KeyError, ValueError):
            cursor = None
        portions = read_in_portions(files, cursor)
        return self._advance(_Read(files, inode, portions, not cursor, wait if is_same else None))

    def read_on(self) -> str | None:
        """One more portion of the long read whose turn it is. Returns its run if that ends it."""
        for run in self.under_way:
            return None if self._advance(self.under_way.pop(run)).partial else run
        return None

    def _advance(self, read: _Read) -> Observation:
        run, packed = read.files.run, b""
        try:
            found, cursor = next(read.portions)
            if not found.partial:
                self._verify(read.files, found)
                packed = pack(cursor)
        except Exception as error:  # a bug in a reader must cost only this run
            log.exception("could not read a run", run=run)
            found = Observation(problem=f"reading {run} raised {type(error).__name__}: {error}")
            packed = self._cursors.get(run, b"")
        as_it_happened = run in self.digests
        if found.partial:
            self.under_way[run] = read
        else:
            self.digests[run], self._cursors[run] = hash(read.files), packed
            self._plan_retry(run, found, read.last_wait)
        self._report(
            RunChanged(
                watch=self._watch.path,
                path=run,
                found_as=read.files.found_as,
                inode=read.inode,
                found=found,
                cursor=packed,
                from_start=read.from_start,
                as_it_happened=as_it_happened,
                process_alive=self._probes.is_alive(found.process) if found.process else None,
            )
        )
        return found

    def _plan_retry(self, run: str, found: Observation, last_wait: float | None) -> None:
        waits = [] if found.look_again_in is None else [found.look_again_in]
        wait = min(2 * last_wait, _LAST_RETRY) if last_wait else _FIRST_RETRY
        if found.problem and not found.saving:  # likely a write in progress; its end may be silent
            waits.append(wait)
        if waits:
            self._retries[run] = (time.monotonic() + min(waits), wait)

    def _verify(self, files: RunFiles, found: Observation) -> None:
        """Only a run in progress has its checkpoints opened."""
        run, settings = files.run, bad_checkpoint.RULE.of(self._watch.rules)
        verifier = self._verifiers.pop(run, None)
        if settings.enabled and (verifier or is_in_progress(found)):
            verifier = verifier or Verifier(waits=True)
            verifier.verify(run, found, settings.after)
            if found.ending is Ending.FINISHED and not found.final_weights:
                found.final_weights = failed_last_save(found, files)
            if found.look_again_in is not None or is_in_progress(found):
                self._verifiers[run] = verifier
