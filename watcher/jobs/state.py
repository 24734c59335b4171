"""Answers whether a run's job is alive, and why it ended. Every command asks here."""

import math
import signal
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from watcher.jobs.probes.slurm_states import ending_of, is_waiting
from watcher.model.job import (
    NOTICES,
    ON_PURPOSE,
    Cause,
    Failure,
    JobState,
    SlurmJob,
    Stuck,
    first_cause,
)
from watcher.model.restart import Launch
from watcher.model.snapshot import Ending, Snapshot

# What a person, a terminal or a scheduler sends. SIGKILL is as often the kernel's.
_KEYS = (signal.SIGINT, signal.SIGQUIT)
_DELIBERATE = frozenset(
    (*NOTICES, *_KEYS, signal.SIGHUP, signal.SIGTERM, signal.SIGPIPE, signal.SIGXCPU)
)
# A job has got over a signal once it has lived this long, or has trained on for a little while.
_GOT_OVER_SECONDS = 1800.0
_TRAINED_ON_SECONDS, _TRAINED_ON_STEPS = 5.0, 3

# How long before the run's last progress its output may have been last written, and still count.
_OUTPUT_SLACK_SECONDS = 5.0
_EXIT_SLACK_SECONDS = 300.0  # the callback's last line can wait for other exit handlers
_EXIT_PATIENCE_SECONDS = 60.0  # torchrun gives its other ranks 30 s to end
_SAME_MOMENT_SECONDS = 10.0  # progress can go to one file and errors to another
_STACK_FRESH_SECONDS = 180.0
_LONGEST_LAST_LINE = 4096


class Printed(Struct, frozen=True):
    """One file of the job's output, and the failure that it ends in, if any."""

    path: str
    written_at: float
    failure: Failure | None = None


class Signal(Struct, frozen=True):
    """A signal that came to `watcher run`, and so to its command."""

    number: int
    at: float  # on the clock of `JobEvidence.now`
    step: int | None = None  # the run's step by then


class Child(Struct, frozen=True):
    """What `watcher run` knows of the command that it started."""

    status: int | None  # negative for a signal, and `None` while it runs
    tail: bytes = b""  # the end of its output
    signals: tuple[Signal, ...] = ()
    ended_for: Failure | None = None  # why watcher itself ended it


class JobEvidence(Struct, frozen=True, kw_only=True):
    """All that is known of one run's job. Each source may be missing."""

    seen: Snapshot  # the run's files, with the callback's record of its process and failure
    now: float = 0.0
    output: tuple[Printed, ...] = ()
    got_sigterm: bool = False  # every rank wrote its stack on SIGTERM
    stuck: Stuck | None = None
    noted: JobState | None = None  # how `watcher run` saw this launch end
    process_alive: bool | None = None  # `None` where this host cannot tell
    slurm: SlurmJob | None = None
    slurm_answers: bool = False  # else `slurm` is only what was last known
    child: Child | None = None
    presumed_over: bool = False  # the run has long been silent, or a person asks why it ended


def job_state(evidence: JobEvidence) -> JobState:
    """Weigh the evidence. This reads no file and no clock."""
    seen, child = evidence.seen, evidence.child
    if evidence.slurm and is_waiting(evidence.slurm):
        job = JobState(state="waiting")
    elif child and child.status is not None:
        job = _after_exit(evidence, child, child.status)
    elif evidence.noted and not _was_restarted(evidence):
        job = evidence.noted
    elif seen.ended:
        job = _after_training(evidence)
    else:
        job = _during_training(evidence)
    if evidence.presumed_over and job.state == "unknown" and job.failure:
        job = replace(job, state="ended")  # an error, and nothing since
    if child and child.status is None and job.state != "waiting":
        # Its exit may yet say more than the end of one of its processes does.
        job = replace(job, state="ending" if job.over and job.failure else "alive")
    return replace(job, as_of=seen.progress_at, slurm=evidence.slurm)


def with_launch(job: JobState, launch: Launch, seen: Snapshot, silence: float) -> JobState:
    """Add to a scan's answer what `watcher run` knows of the command that it started.

    `silence` is the seconds since the run's last sign of life.
    """
    if launch.outcome:
        job = replace(launch.outcome, slurm=job.slurm)
    elif job.state == "unknown":
        job = replace(job, state="alive")
    elif job.over and silence < _EXIT_PATIENCE_SECONDS:
        # The command's exit is near if one of its processes has ended, and will say more.
        job = replace(job, state="ending")
    if launch.life == "none" and not (launch.outcome or seen.process):
        job = replace(job, failure=Failure("hung"))  # which its files alone could not tell
    return replace(job, as_of=seen.progress_at)


def is_asked_to_end(
    received: Sequence[tuple[int, float]], progressed_at: float | None, now: float
) -> bool:
    """Return whether a job that still runs may be on its way out, given its signals and times."""
    return any(
        number in _DELIBERATE and not (number in NOTICES and (progressed_at or 0.0) > at)
        for number, at in received
        if now - at < _GOT_OVER_SECONDS
    )


def _during_training(evidence: JobEvidence) -> JobState:
    """Judge the job of a run that has steps left to train."""
    seen, slurm = evidence.seen, evidence.slurm
    restarted = _was_restarted(evidence)
    running = bool(slurm and evidence.slurm_answers and slurm.state == "RUNNING")
    alive, recorded = (None, None) if restarted else (evidence.process_alive, seen.failure)
    told_to_stop = seen.ending is Ending.INTERRUPTED
    by_slurm = ending_of(slurm, told_to_stop=told_to_stop) if slurm else None
    if alive and slurm and (seen.progress_at or 0.0) > (slurm.ends_at or math.inf):
        by_slurm = None  # it has been started again by hand

    log = _failed_log(evidence, restarted=restarted)
    printed = log.failure if log else None
    if printed and restarted and running and (printed.by_scheduler or printed.cause in ON_PURPOSE):
        log = printed = None  # the end of the attempt before, in an appended log
    has_hooks = _has_hooks(seen) and not restarted
    gone = alive is False and not told_to_stop  # a script often resumes a run that saved and left
    last_word = log is not None and _is_last_word(evidence, log, has_hooks=has_hooks)
    over = bool(by_slurm or recorded or gone or (last_word and not alive))

    unrecorded = None
    if has_hooks and evidence.got_sigterm and not (recorded or alive):
        unrecorded, over = Failure("cancelled", "The process received SIGTERM"), True
    elif has_hooks and gone and not recorded:  # any other end would have left a record
        unrecorded = Failure("crash")
        printed = printed if printed and printed.certain else None
    failure = first_cause(recorded, printed, by_slurm, unrecorded)
    source = log.path if log and failure is printed else None
    if over:
        failure = failure or Failure("none")
        return JobState(state="ended", failure=failure, source=source, restarted=restarted)

    stuck = evidence.stuck if has_hooks else None
    writes_stacks = stuck is not None and evidence.now - stuck.written_at < _STACK_FRESH_SECONDS
    return JobState(
        state="alive" if alive or running or writes_stacks else "unknown",
        failure=None if alive else failure,
        source=None if alive else source,
        stuck=stuck,
        restarted=restarted,
    )


def _after_training(evidence: JobEvidence) -> JobState:
    """Judge what follows the last step, since the last save or evaluation can still fail."""
    log = _failed_log(evidence, restarted=False)
    if log and log.failure and log.failure.certain and log.failure.cause != "cancelled":
        return JobState(state="ended", failure=log.failure, source=log.path)
    return JobState(state="ended")


def _after_exit(evidence: JobEvidence, child: Child, status: int) -> JobState:
    """Judge a command that `watcher run` has seen exit."""
    from watcher.jobs.output.classify import failure_in  # slow to load

    if child.ended_for:
        return JobState(state="ended", failure=replace(child.ended_for, by_watcher=True))
    seen, killed_by = evidence.seen, _signal_of(status)
    printed = failure_in(child.tail)
    if printed and status != 0 and not killed_by:
        printed = replace(printed, certain=True)  # it was not survived after all
    elif printed and not (printed.certain and (status or seen.step or seen.process)):
        printed = None  # exit code 0 is doubted only of a command that was seen to train
    logged = _after_training(evidence).failure  # the command may send its output to a file
    recorded = seen.failure if seen.failure and seen.failure.cause != "none" else None
    failure = first_cause(recorded, printed, logged, _signalled(killed_by) if killed_by else None)

    if status == 0 and seen.ended:
        failure = None if failure and failure.cause in ON_PURPOSE else failure
    elif not (failure and failure.cause in ON_PURPOSE):
        # Whatever the job tripped over on its way out, it was told to go.
        told = [each.number for each in child.signals if not _got_over(each, evidence, failure)]
        if asked := [*told, *_DELIBERATE.intersection([killed_by])]:
            failure = _signalled(asked[-1])
        elif seen.ending is Ending.INTERRUPTED:
            failure = Failure("preempted")
    if failure is None and status != 0:
        failure = Failure("exception", _last_line(child.tail), second_hand=True)
    elif failure is None and _has_hooks(seen) and not (seen.ended or seen.failure):
        # A pipe can hide a kill behind exit code 0. An exit on purpose leaves a record.
        failure = _signalled(signal.SIGTERM) if evidence.got_sigterm else Failure("crash")
    return JobState(state="ended", failure=failure, exit_status=status)


def _got_over(received: Signal, evidence: JobEvidence, failure: Failure | None) -> bool:
    """Return whether the job outlived a signal, which then does not explain its end."""
    lived, status = evidence.now - received.at, evidence.child and evidence.child.status
    steps = 0 if received.step is None else evidence.seen.step - received.step
    trained_on = lived >= _TRAINED_ON_SECONDS and steps >= _TRAINED_ON_STEPS
    failed_by_itself = failure is not None and not failure.second_hand
    is_notice = received.number in NOTICES
    ran_to_its_end = is_notice and status == 0 and (trained_on or not evidence.seen.step)
    crashed_later = failed_by_itself and (trained_on or is_notice)
    return lived > _GOT_OVER_SECONDS or ran_to_its_end or crashed_later


def _failed_log(evidence: JobEvidence, *, restarted: bool) -> Printed | None:
    """Return the log with the first cause, of those written to since the last progress."""
    seen, slurm = evidence.seen, evidence.slurm
    slack = _EXIT_SLACK_SECONDS if seen.failure else _OUTPUT_SLACK_SECONDS
    since = (seen.progress_at or 0.0) - slack
    if restarted and slurm and slurm.started_at:
        since = slurm.started_at
    recent = [log for log in evidence.output if log.written_at >= since]
    recent.sort(key=lambda log: -log.written_at)
    failure = first_cause(*(log.failure for log in recent))
    return next(log for log in recent if log.failure is failure) if failure else None


def _is_last_word(evidence: JobEvidence, log: Printed, *, has_hooks: bool) -> bool:
    """Return whether a log's failure, by itself, shows the job to be over."""
    failure = log.failure
    if not (failure and failure.certain):
        return False
    if has_hooks and failure.cause == "exception" and not failure.second_hand:
        return False  # the callback would have recorded one of the training process itself
    newest = max(each.written_at for each in evidence.output)
    is_latest = newest - log.written_at < _SAME_MOMENT_SECONDS
    return is_latest and log.written_at >= (evidence.seen.progress_at or 0.0)


def _was_restarted(evidence: JobEvidence) -> bool:
    """Return whether Slurm has begun another attempt since the run's files were written."""
    slurm, process = evidence.slurm, evidence.seen.process
    if not (slurm and slurm.restarts):
        return False
    if process and process.slurm_job:
        return slurm.restarts > process.slurm_restarts
    return (slurm.started_at or 0.0) > (evidence.seen.progress_at or 0.0)


def _has_hooks(seen: Snapshot) -> bool:
    """Return whether the callback records how this launch ends."""
    return bool(seen.process and seen.process.ranks)


def _signal_of(status: int) -> signal.Signals | None:
    """Return the signal that an exit status stands for. A shell turns one into a code."""
    number = -status if status < 0 else status - 128
    return next((each for each in signal.Signals if each == number), None)


def _signalled(number: int) -> Failure:
    name = signal.Signals(number).name
    cause: Cause = "cancelled" if number in _DELIBERATE else "crash"
    return Failure(cause, name, keyboard=number in _KEYS)


def _last_line(tail: bytes) -> str | None:
    from watcher.jobs.output.masking import quote  # slow to load

    lines = tail.decode(errors="replace").strip().splitlines()
    return quote(lines[-1][-_LONGEST_LAST_LINE:]) if lines else None
