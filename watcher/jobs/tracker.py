"""Gathers the evidence on each run's job at every scan of the daemon, and waits for a cause."""

import math
import time
from collections.abc import Callable, Mapping

import structlog
from msgspec import Struct, field
from msgspec.structs import replace

from watcher.files.content import status_of
from watcher.jobs.evidence import in_files, named_logs, slurm_id, with_records

# Loaded now and not at a failure, since the installation may have changed by then.
from watcher.jobs.output import classify  # noqa: F401
from watcher.jobs.output.follower import OutputFollower
from watcher.jobs.output.logs import LogFinder
from watcher.jobs.probes.host import Probes
from watcher.jobs.probes.slurm_states import has_ended
from watcher.jobs.probes.trainers import TrainerSearch, TrainingProcess
from watcher.jobs.slurm_tracker import SlurmTracker
from watcher.jobs.state import JobEvidence, job_state
from watcher.model.clock import Clock
from watcher.model.job import Failure, JobState, SlurmJob
from watcher.model.snapshot import Snapshot
from watcher.rules import stall
from watcher.settings import Watch

# Scans between searches for a job's logs. A new log in the run itself prompts one.
_FIND_RARELY, _FIND_OFTEN = 30, 6
_SEARCH_EVERY_SECONDS = 60.0
_AFTER_END_SECONDS = 1800.0  # for which a last save or evaluation may go on
# How long an apparent end must last before it is reported:
_LAST_WORDS_SECONDS = 3.0  # for a launcher or a shell to say why, or the job to go on
_UNSEEN_END_SECONDS = 20.0  # for a clean end to show in the files
_LONGEST_WAIT_SECONDS = 90.0  # for Slurm's word, or for the output to pause

log = structlog.get_logger()


class _Tracked(Struct):
    """Holds what is remembered of one run between scans. Times are monotonic."""

    slurm: SlurmTracker
    output: OutputFollower = field(default_factory=OutputFollower)
    logs: list[str] = []
    scans_since_found: int = _FIND_RARELY
    activity_at: float | None = None
    progress_at: float | None = None
    moved_at: float = 0.0
    grew_at: float = 0.0
    trainers: list[TrainingProcess] = []
    searched_at: float | None = None
    trainers_gone_at: float | None = None  # by the wall clock, to compare with file times
    over_since: float | None = None
    failed: bool = False  # looking at it raised an error


class Jobs:
    """Follows the jobs of the runs under one watched path. It belongs to the scanner's thread."""

    def __init__(
        self,
        watch: Watch,
        probes: Probes,
        known: Mapping[str, SlurmJob],
        clock: Clock = time,
        has_exit_record: Callable[[str], bool] = lambda run: True,
    ) -> None:
        """`known` are the jobs from before a restart, which Slurm may have forgotten by now."""
        self._clock = clock
        self._has_exit_record = has_exit_record  # as last listed, which costs the storage no call
        self._patterns = watch.layout.job_logs
        self._enabled = stall.RULE.of(watch.rules).enabled
        self._probes = probes
        self._known = known
        self._finder = LogFinder()
        self._search = TrainerSearch()
        self._tracked: dict[str, _Tracked] = {}

    def look(
        self, active: Mapping[str, Snapshot], answered: Callable[[], None]
    ) -> dict[str, JobState]:
        """Return the state of each run's job.

        Call it before the runs' files are read, so that a clean end is not taken for a death.
        """
        runs = active if self._enabled else {}
        earlier, self._tracked = self._tracked, {}
        for run in runs:
            self._tracked[run] = earlier.get(run) or self._start_tracking(run)
            answered()  # or slow storage would be taken for a mount that hangs
        self._search_for_trainers({run: seen for run, seen in runs.items() if not seen.process})
        found = {}
        for run, tracked in self._tracked.items():
            try:
                found[run] = self._look(run, runs[run], tracked)
            except Exception:  # the run is still timed, only with no cause
                found[run] = JobState(as_of=runs[run].progress_at)
                if not tracked.failed:
                    log.exception("could not look at a run's job", run=run)
                tracked.failed = True
            answered()
        return found

    def after_read(self, run: str, seen: Snapshot) -> tuple[JobState | None, float | None]:
        """Return the state of a job that `look` does not follow: its run is new or has ended.

        The output of a run that has just ended may yet show a failure. The second value is then
        the seconds after which to ask again.
        """
        if not self._enabled or (run in self._tracked and not seen.ended):
            return None, None
        now = self._clock.time()
        try:
            evidence = in_files(run, seen, self._patterns, now, self._finder)
            alive = self._probes.is_alive(seen.process) if seen.process and not seen.ended else None
            job = job_state(replace(evidence, process_alive=alive))
        except Exception:
            log.exception("could not look at a run's job", run=run)
            return None, None
        age = abs(now - seen.last_write)  # the storage's clock may be ahead
        may_yet_fail = seen.ended and evidence.output and age < _AFTER_END_SECONDS
        return job, max(_LAST_WORDS_SECONDS, age) if may_yet_fail else None

    def _start_tracking(self, run: str) -> _Tracked:
        owner = status.st_uid if (status := status_of(run)) else -1
        return _Tracked(SlurmTracker(owner, self._known.get(run), self._clock.monotonic()))

    def _search_for_trainers(self, runs: dict[str, Snapshot]) -> None:
        """Search for the runs that are new, or have moved with no process known to train them."""
        now, due = self._clock.monotonic(), []
        for run, seen in runs.items():
            each = self._tracked[run]
            if (seen.progress_at or 0.0) > (each.trainers_gone_at or math.inf):
                each.trainers, each.trainers_gone_at, each.searched_at = [], None, None
            last = each.searched_at
            if last is None or (not each.trainers and each.moved_at > last + _SEARCH_EVERY_SECONDS):
                due.append(run)
        if due and self._search.begin(due):
            for run in due:
                self._tracked[run].searched_at = now

    def _look(self, run: str, seen: Snapshot, tracked: _Tracked) -> JobState:
        now = self._clock.monotonic()
        has_just_moved = tracked.progress_at not in (None, seen.progress_at)
        if seen.progress_at != tracked.progress_at:
            tracked.progress_at, tracked.moved_at = seen.progress_at, now
            tracked.over_since = None
        if (trainers := self._search.found.pop(run, None)) is not None:
            tracked.trainers, tracked.trainers_gone_at = trainers, None
        alive = self._is_alive(seen, tracked)
        hint = next((each.slurm_job for each in tracked.trainers if alive), None)
        tracked.slurm.update(run, seen, tracked.moved_at, hint, now)
        suspect = alive is False or seen.failure is not None or tracked.over_since is not None
        if has_just_moved and not suspect:
            tracked.output.note_progress(seen.progress_at or 0.0)
        grew = tracked.output.look(self._logs(run, seen, tracked), at_once=suspect)
        tracked.grew_at = now if grew else tracked.grew_at
        evidence = JobEvidence(
            seen=seen,
            now=self._clock.time(),
            output=tracked.output.printed(),
            process_alive=alive,
            slurm=tracked.slurm.job,
            slurm_answers=tracked.slurm.asked_at is not None,
        )
        job = job_state(evidence)
        if job.state in ("ending", "ended") or not (has_just_moved or job.waiting):
            exited = job.state in ("ending", "ended") or self._has_exit_record(run)
            job = job_state(with_records(run, evidence, may_have_exited=exited))
        if job.state not in ("ending", "ended"):
            tracked.over_since = None
            return replace(job, output_grew=grew)
        if tracked.over_since is None:
            tracked.over_since, tracked.scans_since_found = now, _FIND_RARELY
        waited_enough = now - tracked.over_since > _LONGEST_WAIT_SECONDS
        settled = waited_enough or (job.over and _is_settled(job, evidence, tracked, now))
        return replace(job, state="ended" if settled else "ending")

    def _is_alive(self, seen: Snapshot, tracked: _Tracked) -> bool | None:
        if seen.process:
            return self._probes.is_alive(seen.process)
        if not tracked.trainers:
            return None
        if any(each.is_alive() for each in tracked.trainers):
            return True
        tracked.trainers_gone_at = tracked.trainers_gone_at or self._clock.time()
        return False

    def _logs(self, run: str, seen: Snapshot, tracked: _Tracked) -> list[str]:
        job, logs = tracked.slurm.job, tracked.output.logs
        is_current = bool(logs) and logs[0].written_at >= (seen.progress_at or 0.0)
        is_missing = bool(self._patterns) and not is_current
        tracked.scans_since_found += 1
        is_due = tracked.scans_since_found >= (_FIND_OFTEN if is_missing else _FIND_RARELY)
        if is_due or (not is_current and seen.activity_at != tracked.activity_at):
            tracked.logs = self._finder.find(run, self._patterns, slurm_id(seen, job))
            tracked.scans_since_found, tracked.activity_at = 0, seen.activity_at
        of_trainers = [path for each in tracked.trainers for path in each.outputs]
        return [*named_logs(seen, job), *of_trainers, *tracked.logs]


def _is_settled(job: JobState, evidence: JobEvidence, tracked: _Tracked, now: float) -> bool:
    """Return whether no more is to be learned by waiting, such as who sent a signal."""
    seen, since, failure = evidence.seen, tracked.over_since or now, job.failure
    if failure is None or failure.by_watcher or job.exit_status is not None:
        return True
    is_final = not failure.vagueness and failure.cause != "preempted"
    if _awaits_slurm(failure, tracked, since, is_final=is_final):
        return False
    if failure.cause == "none" and not seen.process:
        ended_at = job.slurm.ends_at if job.slurm else None
        waited = max(now - since, evidence.now - ended_at if ended_at and now > since else 0.0)
        return waited >= _UNSEEN_END_SECONDS
    if tracked.output.logs:
        return now - max(tracked.grew_at, 0.0 if is_final else since) >= _LAST_WORDS_SECONDS
    has_peers = seen.process is not None and (seen.process.ranks or 1) > 1
    return not has_peers or now - since >= _LAST_WORDS_SECONDS


def _awaits_slurm(failure: Failure, tracked: _Tracked, since: float, *, is_final: bool) -> bool:
    job, asked_at = tracked.slurm.job, tracked.slurm.asked_at
    if asked_at is None:
        return False
    if job and has_ended(job):  # but the latest progress may be the next job's
        return asked_at < tracked.moved_at and not is_final
    if is_final or not (job or failure.cause in ("preempted", "cancelled")):
        return False
    is_leaving = job is not None and job.state == "COMPLETING"
    return asked_at < since or (is_leaving and failure.cause != "cancelled")
