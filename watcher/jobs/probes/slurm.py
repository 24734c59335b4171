"""Asks Slurm about all of the watched users' jobs at once.

The answer is read as text: the JSON of `squeue` changes between releases.
"""

import os
import pwd
import re
import shutil
import subprocess
import time
from collections.abc import Collection
from contextlib import suppress

from msgspec import Struct

from watcher.model.job import SlurmJob

_TIMEOUT_SECONDS = 15.0
_SCRIPTS_A_TIME = 10
_LONGEST_SCRIPT = 64 * 1024
_SEPARATOR = "\x1f"
_FIELDS = (
    *("JobID", "ArrayJobID", "ArrayTaskID", "State", "Reason", "RestartCnt", "exit_code"),
    *("StartTime", "EndTime", "TimeLimit", "UserID", "UserName", "BatchHost"),
    *("Name", "WorkDir", "Command", "STDOUT", "STDERR"),
)
_CONFIGS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
_LOG_PATTERN = re.compile(r"%(\d{0,2})([%AaJjNux])")
_ABSENT = ("", "(null)", "N/A", "n/a")


class SlurmError(Exception):
    pass


class Queue(Struct, frozen=True):
    asked_at: float  # monotonic
    owners: frozenset[int]
    jobs: dict[str, SlurmJob]
    scripts: dict[str, str]  # by job: its command line, and its batch script once that is read
    unread: frozenset[str] = frozenset()  # jobs whose batch script is still to be read


def is_installed() -> bool:
    """Return whether Slurm can be asked. A package with no config would only ask the DNS."""
    program = shutil.which("squeue")
    if program not in ("/usr/bin/squeue", "/bin/squeue"):
        return program is not None
    is_set = "SLURM_CONF" in os.environ or "SLURM_CONF_SERVER" in os.environ
    return is_set or any(map(os.path.exists, _CONFIGS))


class Slurm:
    def __init__(self) -> None:
        self._scripts: dict[str, str] = {}

    def ask(self, owners: Collection[int], scripts_of: Collection[int] = ()) -> Queue:
        """List the owners' jobs, with the batch scripts of `scripts_of`. Raises SlurmError."""
        asked_at, known = time.monotonic(), frozenset(filter(_has_account, owners))
        columns = ",".join(f"{name}:{_SEPARATOR}" for name in _FIELDS)
        users = ",".join(map(str, sorted(known)))
        text = _run("squeue", "-h", "-a", "-t", "all", "-u", users, "-O", columns) if known else ""
        rows = [line.split(_SEPARATOR) for line in text.split("\n")]
        named = [dict(zip(_FIELDS, row, strict=False)) for row in rows if len(row) >= len(_FIELDS)]
        if text.strip() and not named:
            raise SlurmError("squeue gave an answer in an unknown form")
        jobs = {row["JobID"]: _job(row) for row in named}
        unread = self._read_scripts(jobs, scripts_of)
        scripts = {
            row["JobID"]: f"{row['Command']}\n{self._scripts.get(row['JobID'], '')}"
            for row in named
        }
        return Queue(asked_at, known, jobs, scripts, unread)

    def _read_scripts(self, jobs: dict[str, SlurmJob], owners: Collection[int]) -> frozenset[str]:
        """Fetch a few more scripts as they were submitted, and return the jobs still to do."""
        self._scripts = {job: text for job, text in self._scripts.items() if job in jobs}
        unread = [
            job
            for job in jobs.values()
            if job.id not in self._scripts and (job.started_at or job.restarts)
        ]
        for job in [each for each in unread if each.owner in owners][-_SCRIPTS_A_TIME:]:
            self._scripts[job.id] = ""
            with suppress(SlurmError):  # not a batch job, or not ours to read
                text = _run("scontrol", "write", "batch_script", job.id, "-")
                self._scripts[job.id] = text[:_LONGEST_SCRIPT]
        return frozenset(job.id for job in unread if job.id not in self._scripts)


def _run(*command: str) -> str:
    # A user's own SQUEUE_* settings would filter the answer or change its form.
    environment = {
        name: text for name, text in os.environ.items() if not name.startswith("SQUEUE_")
    }
    try:
        done = subprocess.run(
            command,
            env=environment | {"SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"{command[0]} did not answer ({type(error).__name__})") from error
    if done.returncode:
        raise SlurmError(os.fsdecode(done.stderr).strip()[-200:] or f"{command[0]} failed")
    return done.stdout.decode(errors="replace")


def _has_account(owner: int) -> bool:
    """Return whether the user exists. One unknown user makes `squeue` refuse the question."""
    with suppress(KeyError):
        return bool(pwd.getpwuid(owner))
    return False


def _job(row: dict[str, str]) -> SlurmJob:
    pending = row["State"] == "PENDING"  # its times are guesses, and change all the time
    return SlurmJob(
        id=row["JobID"],
        state=row["State"],
        reason=row["Reason"],
        restarts=_whole(row["RestartCnt"]) or 0,
        wait_status=_wait_status(row["exit_code"]),
        started_at=None if pending else _whole(row["StartTime"]),
        ends_at=None if pending else _whole(row["EndTime"]),
        time_limit=_seconds(row["TimeLimit"]),
        logs=tuple(
            {_log(row[name], row): 0 for name in ("STDOUT", "STDERR") if row[name] not in _ABSENT}
        ),
        name=row["Name"],
        owner=_whole(row["UserID"]) or 0,
        folder=row["WorkDir"],
    )


def _log(pattern: str, row: dict[str, str]) -> str:
    """Return a log's path. `squeue` expands no pattern, and misnames an array task's default."""
    job, task = row["JobID"], row["ArrayTaskID"]
    if task.isdecimal() and os.path.basename(pattern) == f"slurm-{job}.out":
        pattern = os.path.join(os.path.dirname(pattern), "slurm-%A_%a.out")
    values = {
        "%": "%",
        "A": row["ArrayJobID"],
        "a": task if task.isdecimal() else "4294967294",
        "J": job,
        "j": job,
        "N": row["BatchHost"],
        "u": row["UserName"],
        "x": row["Name"],
    }

    def expand(found: re.Match[str]) -> str:
        value = values[found[2]]
        return value.zfill(int(found[1] or 0)) if value.isdecimal() else value

    return os.path.join(row["WorkDir"], _LOG_PATTERN.sub(expand, pattern))


def _wait_status(text: str) -> int:
    """Read an exit code: a wait status up to Slurm 22.05, and `status:signal` since 23.02."""
    status, colon, number = text.partition(":")
    return (_whole(status) or 0) << 8 | (_whole(number) or 0) if colon else _whole(text) or 0


def _whole(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 19 else None


def _seconds(limit: str) -> float | None:
    """Read a time limit, given as `[[days-]hours:]minutes:seconds`."""
    if not (found := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", limit)):
        return None
    units = (86400, 3600, 60, 1)
    return float(sum(int(n or 0) * unit for n, unit in zip(found.groups(), units, strict=True)))
