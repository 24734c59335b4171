"""`watcher why`."""

import argparse
import json
import os
import time

from msgspec import Struct
from msgspec.structs import replace

from watcher.cli.stderr import note, refuse
from watcher.config.locate import look_up
from watcher.config.watch_paths import watch_of
from watcher.files.errors import BadFile, Unreadable, reason_of
from watcher.jobs.output.logs import LogFinder, look_at, read_failure
from watcher.logs.formats import RUN_NAMES, format_of
from watcher.model.incident import Fault
from watcher.model.job import Failure, JobState, first_cause
from watcher.model.snapshot import STATE_FILE, Ending, Snapshot
from watcher.model.text import printable
from watcher.rules import stall
from watcher.settings import Settings

_LEAST_HANG_SECONDS = 5.0


class _Answer(Struct):
    fault: Fault | None
    otherwise: str = "No failure shows: the job finished, or its output simply stops."
    ended_by_watcher: bool = False


def run(args: argparse.Namespace) -> int:
    path = args.path
    try:
        if os.path.isdir(path) or os.path.basename(path) in (STATE_FILE, *RUN_NAMES):
            is_file = os.path.exists(path) and not os.path.isdir(path)
            folder = os.path.dirname(path) or "." if is_file else path
            answer = _of_run(folder, look_up(args.config, note, about=[path]))
        elif not format_of(path).is_text or os.path.isfile(os.path.dirname(path)):
            answer = _of_run(path, look_up(args.config, note, about=[path]))  # as of a tracker
        else:
            os.stat(path)
            answer = _of_logs([path])
    except (OSError, ValueError, BadFile) as error:
        return refuse(f"{path}: {reason_of(error)}")
    fault = answer.fault
    cause = fault.cause if fault else "none"
    if args.format == "json":
        message = printable(fault.message if fault else answer.otherwise)
        evidence = fault.evidence if fault else None
        print(json.dumps({"cause": cause, "evidence": evidence, "message": message}))
    elif fault:
        lines = (f"{path}: {fault.headline} ({cause})", fault.message, fault.advice)
        print("\n".join(map(printable, filter(None, lines))))
    else:
        print(printable(f"{path}: {answer.otherwise}"))
    return int(cause != "none" or answer.ended_by_watcher)


def _of_logs(paths: list[str], *, name_it: bool = False) -> _Answer:
    """Answer from a job's output alone, where there is no run to weigh it against."""
    logs = look_at(paths)
    if not logs:
        raise BadFile("not a regular file")
    found = {read_failure(log): log.path for log in reversed(logs)}
    failure = first_cause(*found)
    return _Answer(stall.failed(failure, found[failure] if name_it else None) if failure else None)


def _of_run(path: str, settings: Settings) -> _Answer:
    from watcher import judging
    from watcher.jobs.evidence import on_this_host  # a lone log needs none of these
    from watcher.jobs.state import job_state

    try:
        files = judging.one_run(path, settings)
    except Unreadable as error:
        if isinstance(error, judging.SeveralRuns) or not (logs := _logs_in(path, settings)):
            raise
        return _of_logs(logs, name_it=True)
    watch = watch_of(settings, files.found_as, files.run)
    found = judging.stepped(files, watch, name=path)
    seen = found.seen
    evidence = on_this_host(found.path, seen, watch.layout.job_logs, time.time())
    job, fault = job_state(replace(evidence, presumed_over=True)), None
    if job.over:
        fault = ending[1] if (ending := stall.ended(seen, job)) else None
    elif job.state == "unknown" and seen.ending is Ending.INTERRUPTED:
        fault = stall.told_to_stop()
    elif job.state == "alive":
        timer = judging.timer_by_files(found, evidence)
        is_overdue = timer.overdue(stall.RULE.of(watch.rules), evidence.now) > 0
        if is_overdue or _is_stuck(job, evidence.now - timer.progress_at, seen):
            fault = stall.overdue(seen, job, timer, evidence.now)[1]
    if seen.problem and not seen.saving:
        if fault is None:
            raise Unreadable(seen.problem)
        note(seen.problem)
    return _Answer(fault, _without_failure(seen, job), (job.failure or Failure("none")).by_watcher)


def _logs_in(folder: str, settings: Settings) -> list[str]:
    """Find the output of a job that ended before it had saved anything."""
    folder = os.path.realpath(folder)
    return LogFinder().find(folder, watch_of(settings, folder).layout.job_logs)


def _is_stuck(job: JobState, silence: float, seen: Snapshot) -> bool:
    """Return whether the stacks show a hang already, before the daemon would call it one."""
    return bool(
        job.stuck and not job.stuck.slow_work and seen.step and silence >= _LEAST_HANG_SECONDS
    )


def _without_failure(seen: Snapshot, job: JobState) -> str:
    step = f"step {seen.step}" + (f" of {seen.max_steps}" if seen.max_steps else "")
    if job.waiting and job.slurm:
        return f"It is waiting: Slurm job {job.slurm.id} is {job.slurm.state}."
    if seen.ended and seen.ending:
        return f"It {seen.ending.value} at {step}."
    if job.state == "alive":
        return f"It is still running, at {step}."
    if job.over:
        return f"It exited with code 0, at {step}."
    return (
        f"No failure shows, at {step}. It may still be running;"
        " if not, give `watcher why` the job's output file."
    )
