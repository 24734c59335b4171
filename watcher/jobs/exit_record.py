"""Keeps how `watcher run` saw a job end in the run's folder, where other commands find it.

Only `watcher run` knows the exit status, and that a SIGTERM was its own.
"""

import json
import os
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from watcher.files.content import bytes_or_empty, names_in, status_of
from watcher.files.names import EXIT_RECORD
from watcher.files.run_files import modified_at
from watcher.model.job import Failure, JobState
from watcher.model.snapshot import Snapshot

_MOST_BYTES = 16 * 1024


class _Record(Struct, frozen=True):
    failure: Failure | None
    exit_status: int | None
    launch: str | None
    step: int


def write(run: str, seen: Snapshot, job: JobState) -> None:
    """Record a job's end. An empty folder stays empty, since scripts refuse one that is not."""
    launch = seen.process.launch if seen.process else None
    record = msgspec.to_builtins(_Record(job.failure, job.exit_status, launch, seen.step))
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK | os.O_NOFOLLOW
    if names_in(run):
        with (
            suppress(OSError),
            open(os.open(os.path.join(run, EXIT_RECORD), flags, 0o666), "w") as file,
        ):
            json.dump(record, file)


def remove(run: str) -> None:
    """Take the record away, before the command is launched again."""
    with suppress(OSError):
        os.unlink(os.path.join(run, EXIT_RECORD))


def read(run: str, seen: Snapshot) -> JobState | None:
    """Return the recorded end, unless the run has been launched again since."""
    path = os.path.join(run, EXIT_RECORD)
    if not (status := status_of(path)):
        return None
    try:
        record = msgspec.json.decode(bytes_or_empty(path, count=_MOST_BYTES), type=_Record)
    except (msgspec.MsgspecError, UnicodeDecodeError):
        return None
    if seen.process:  # the callback's last lines can follow the record
        is_stale = record.launch != seen.process.launch
    else:
        is_stale = seen.step > record.step or (seen.progress_at or 0.0) > modified_at(status)
    if is_stale:
        return None
    failure = record.failure
    if failure:
        from watcher.jobs.output.masking import quote  # slow to load

        evidence, place = (each and quote(each) for each in (failure.evidence, failure.place))
        failure = replace(failure, evidence=evidence, place=place)
    return JobState(state="ended", failure=failure, exit_status=record.exit_status)
