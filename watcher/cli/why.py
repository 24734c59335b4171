"""`watcher why`."""

import argparse
import json
import os

from msgspec import Struct

from watcher.cli.run_settings import settings_for
from watcher.cli.stderr import refuse, say
from watcher.files.errors import BadFile, Unreadable, reason_of
from watcher.jobs.output.logs import look_at, read_failure
from watcher.logs.formats import RUN_NAMES
from watcher.model.incident import Fault
from watcher.model.job import first_cause
from watcher.model.observation import STATE_FILE, Ending
from watcher.model.text import printable
from watcher.rules import stall


class _Answer(Struct):
    fault: Fault | None
    otherwise: str = "No failure shows: the job finished, or its output simply stops."


def run(args: argparse.Namespace) -> int:
    path = args.path
    try:
        if os.path.isdir(path) or os.path.basename(path) in (STATE_FILE, *RUN_NAMES):
            answer = _of_run(path, args.config)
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
    return int(cause != "none")


def _of_logs(paths: list[str], *, name_it: bool = False) -> _Answer:
    logs = look_at(paths)
    if not logs:
        raise BadFile("not a regular file")
    found = {read_failure(log): log.path for log in reversed(logs)}
    failure = first_cause(*found)
    return _Answer(stall.failed(failure, found[failure] if name_it else None) if failure else None)


def _of_run(path: str, config: str | None) -> _Answer:
    from watcher.offline import causes  # a lone log needs none of the readers

    settings = settings_for(path, config)
    folder = path if os.path.isdir(path) or not os.path.exists(path) else os.path.dirname(path)
    try:
        found, watch = causes.run_at(folder or ".", settings)
    except causes.OnlyLogs:
        return _of_logs(causes.logs_in(path, settings), name_it=True)
    seen = found.seen
    job, fault = causes.explain(found, watch)
    if seen.problem and not seen.saving:
        if fault is None:
            raise Unreadable(seen.problem)
        say(f"note: {seen.problem}")
    step = f"step {seen.step}" + (f" of {seen.max_steps}" if seen.max_steps else "")
    if job.waiting and job.slurm:
        return _Answer(None, f"It is waiting: Slurm job {job.slurm.id} is {job.slurm.state}.")
    if seen.ending is Ending.INTERRUPTED and job.state != "alive":
        return _Answer(fault or stall.told_to_stop())
    if found.ended and seen.ending:
        return _Answer(fault, f"It {seen.ending.value} at {step}.")
    if job.state == "alive":
        return _Answer(fault, f"It is still running, at {step}.")
    return _Answer(
        fault,
        f"No failure shows, at {step}. It may still be running;"
        " if not, give `watcher why` the job's output file.",
    )
