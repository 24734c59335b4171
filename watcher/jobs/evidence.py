"""Weighs what the callback, the process, the job's output and Slurm say of one run's job."""

import math
import time

from msgspec import Struct

from watcher.jobs.output import stacks
from watcher.jobs.output.follower import BY_SCHEDULER, OutputFollower
from watcher.jobs.probes.slurm_states import ending_of, is_waiting
from watcher.model.job import Failure, JobStatus, SlurmJob, first_cause
from watcher.model.observation import Ending, Observation

# How long before the run's last progress its output may have been last written, and still count.
_OUTPUT_SLACK_SECONDS = 5.0
_EXIT_SLACK_SECONDS = 300.0  # the callback's last line can wait for other exit handlers
_STACK_FRESH_SECONDS = 180.0


class Evidence(Struct, kw_only=True):
    run: str
    seen: Observation
    output: OutputFollower
    alive: bool | None = None  # the training process, where this host can tell
    slurm: SlurmJob | None = None
    slurm_answers: bool = False  # else `slurm` is only what was last known
    has_just_moved: bool = False  # then its stacks are not worth a look

    def weigh(self) -> JobStatus:
        """`over` here means only that it looks so now."""
        seen, job, process = self.seen, self.slurm, self.seen.process
        if job and is_waiting(job):
            return JobStatus(as_of=seen.progress_at, slurm=job, waiting=True)
        restarted = self._restarted()
        running = bool(job and self.slurm_answers and job.state == "RUNNING")
        alive, recorded = (None, None) if restarted else (self.alive, seen.failure)
        told_to_stop = seen.ending is Ending.INTERRUPTED
        by_slurm = ending_of(job, told_to_stop=told_to_stop) if job else None
        if alive and job and (seen.progress_at or 0.0) > (job.ends_at or math.inf):
            by_slurm = None  # it has been started again by hand
        printed, source, is_last_word = self._printed(restarted=restarted, running=running)
        gone = alive is False and not told_to_stop  # that is often resumed by a script
        over = bool(by_slurm or recorded or gone or (is_last_word and not alive))

        ranks = process.ranks if process and not restarted else None
        ranks = None if self.has_just_moved and not over else ranks
        unrecorded = None
        if ranks and not (recorded or alive) and stacks.got_sigterm(self.run, ranks):
            unrecorded, over = Failure("cancelled", "The process received SIGTERM"), True
        elif ranks and not recorded and gone:  # any other end would have left a word
            unrecorded = Failure("crash")
            printed = printed if printed and printed.certain else None
        failure = first_cause(recorded, printed, by_slurm, unrecorded)
        stuck = stacks.stuck(self.run, ranks) if ranks and not over else None
        dumps = stuck is not None and time.time() - stuck.written_at < _STACK_FRESH_SECONDS
        return JobStatus(
            as_of=seen.progress_at,
            over=over,
            failure=None if alive and not over else failure,
            source=source if failure is printed else None,
            alive=not over and bool(alive or running or dumps),
            stuck_in=stuck.where if stuck else None,
            slurm=job,
            restarted=restarted,
        )

    def _restarted(self) -> bool:
        job, process = self.slurm, self.seen.process
        if not (job and job.restarts):
            return False
        if process and process.slurm_job:
            return job.restarts > process.slurm_restarts
        return (job.started_at or 0.0) > (self.seen.progress_at or 0.0)

    def _printed(
        self, *, restarted: bool, running: bool
    ) -> tuple[Failure | None, str | None, bool]:
        """The failure in the output, its log, and whether that alone shows the job to be over."""
        seen, at = self.seen, self.seen.progress_at or 0.0
        since = at - (_EXIT_SLACK_SECONDS if seen.failure else _OUTPUT_SLACK_SECONDS)
        if restarted and self.slurm and self.slurm.started_at:
            since = self.slurm.started_at
        if not (found := self.output.failure(since)):
            return None, None, False
        failure, log = found
        by_slurm = failure.cause in BY_SCHEDULER or "NODE FAILURE" in (failure.evidence or "")
        if restarted and running and by_slurm:
            return None, None, False  # the end of the attempt before, in an appended log
        # The callback would have recorded an exception of the training process itself.
        has_hooks = bool(seen.process and seen.process.ranks) and not restarted
        anothers = has_hooks and failure.cause == "exception" and not failure.second_hand
        is_last = log.written_at >= at and self.output.is_latest(log)
        return failure, log.path, failure.certain and is_last and not anothers
