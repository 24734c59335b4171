"""Keeps track of which Slurm job trains a run, from one of Slurm's answers to the next."""

import threading
import time

import structlog
from msgspec import Struct
from msgspec.structs import replace

from watcher.jobs.probes.slurm import Queue, Slurm, SlurmError, is_installed
from watcher.jobs.probes.slurm_match import match, was_running
from watcher.jobs.probes.slurm_states import has_ended
from watcher.model.job import SlurmJob
from watcher.model.snapshot import Snapshot

_LONGEST_BLIND_SECONDS = 6 * 3600.0  # for which a job is believed to be waiting still
_ASK_EVERY_SECONDS = 30.0
_WANTED_FOR_SECONDS = 300.0
_FIRST_ANSWER_SECONDS = 1.0

log = structlog.get_logger()


class _Poller:
    """Asks in a thread, so that no scan waits for Slurm, and only while a run is in progress."""

    def __init__(self) -> None:
        self._slurm = Slurm()
        self._installed: bool | None = None
        self._wanted: dict[tuple[int, bool], float] = {}  # owner, and whether scripts too: until
        self._queue: Queue | None = None
        self._answered = threading.Event()
        self._starting = threading.Lock()

    def queue(self, owner: int, *, scripts: bool) -> Queue | None:
        """Return the latest answer, or `None` without Slurm, or while it does not answer."""
        if self._installed is False:
            return None
        self._wanted[owner, scripts] = time.monotonic() + _WANTED_FOR_SECONDS
        with self._starting:
            if self._installed is None:
                self._installed = is_installed()
                if self._installed:
                    threading.Thread(target=self._poll, name="slurm", daemon=True).start()
                    self._answered.wait(_FIRST_ANSWER_SECONDS)
        return self._queue

    def _poll(self) -> None:
        blind = False
        while True:
            began = time.monotonic()
            wanted = [key for key, until in self._wanted.copy().items() if until > began]
            owners, unmatched = {o for o, _ in wanted}, {o for o, scripts in wanted if scripts}
            try:
                self._queue, blind = self._slurm.ask(owners, unmatched), False
            except Exception as error:
                self._queue = None
                if not blind:
                    report = log.warning if isinstance(error, SlurmError) else log.exception
                    report("Slurm does not answer, so jobs' states are unknown", cause=str(error))
                blind = True
            self._answered.set()
            time.sleep(max(1.0, began + _ASK_EVERY_SECONDS - time.monotonic()))


_POLLER = _Poller()  # one for the whole daemon


class SlurmTracker(Struct):
    """Holds the job of one run. Its times are from the monotonic clock of its caller."""

    owner: int
    job: SlurmJob | None
    known_at: float  # when Slurm last answered, or the tracking began
    asked_at: float | None = None  # of the answer in hand; `None` while there is none
    matched_at: tuple[float, float] = (0.0, 0.0)  # the answer and the move that were matched

    def update(
        self, run: str, seen: Snapshot, moved_at: float, hint: str | None, now: float
    ) -> None:
        """Take in Slurm's latest answer. `moved_at` is when the last progress was noticed."""
        named = seen.process.slurm_job if seen.process else None
        self.asked_at = None
        if seen.process and seen.process.ranks and (not self.job or self.job.id != named):
            self.job = None
            if not named:  # the callback would have named a job
                return
        queue = _POLLER.queue(self.owner, scripts=not (named or self.job))
        if queue is None or self.owner not in queue.owners:
            went_on = self.job and self.job.state != "RUNNING" and moved_at > self.known_at + 1
            if went_on or now - self.known_at > _LONGEST_BLIND_SECONDS:
                self.job = None
            return
        ahead = now - time.monotonic()  # the poller keeps to the real clock
        self.asked_at, self.known_at = queue.asked_at + ahead, now
        earlier, self.matched_at = self.matched_at, (queue.asked_at, moved_at)
        if earlier == self.matched_at:
            return
        at = seen.progress_at or 0.0
        job = self._refreshed(queue, at)
        # Once an answer has followed the last progress, no job that shows later can have made it.
        may_show = earlier[0] + ahead < moved_at or queue.unread
        if named or (may_show and not (job and job.state == "RUNNING")):
            job = match(run, self.owner, seen, queue, hint) or job
        self.job = job if job and was_running(job, at) else None

    def _refreshed(self, queue: Queue, at: float) -> SlurmJob | None:
        job = self.job
        if job is None or job.id in queue.jobs:
            return queue.jobs[job.id] if job else None
        if has_ended(job):
            return job
        return replace(job, state="", started_at=job.started_at or at, ends_at=at)
