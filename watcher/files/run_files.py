"""The times and sizes of one run's files, as its readers are given them."""

import os

from msgspec import Struct

Stamp = tuple[int, int, int]  # modified (ns), size, changed (ns)

UNNUMBERED = 2**62  # sorts after every numbered checkpoint


class File(Struct, frozen=True, gc=False):
    path: str
    stamp: Stamp
    number: int = UNNUMBERED  # from the name of its checkpoint folder
    in_checkpoint: bool = False

    @property
    def written_at(self) -> float:
        return self.stamp[0] / 1e9


class Unfinished(Struct, frozen=True, gc=False):
    """A checkpoint folder that is being written, or whose save died."""

    path: str
    number: int
    written_at: float
    empty: bool


class RunFiles(Struct, frozen=True, gc=False):
    """The files of one run, with their stamps. If two of these are equal, nothing changed."""

    run: str
    found_as: str
    states: tuple[File, ...] = ()
    unfinished: tuple[Unfinished, ...] = ()
    logs: tuple[File, ...] = ()
    results: tuple[File, ...] = ()  # final weights and result files
    activity_at: float | None = None
    kept: tuple[Stamp | None, ...] = ()  # empty without a kept folder
    as_of: str | None = None  # the one file that the user asked about
    # Complete saves of trainers that write no state file. The path is what to resume from.
    other_checkpoints: tuple[File, ...] = ()
    other_unfinished: tuple[Unfinished, ...] = ()
    keys: tuple[tuple[str, str], ...] = ()  # `RunLayout.keys`
    job_logs: tuple[str, ...] = ()  # `RunLayout.job_logs`

    @property
    def is_saving(self) -> bool:
        """Return whether an unfinished checkpoint is the newest."""
        times = [save.written_at for save in (*self.unfinished, *self.other_unfinished)]
        complete = (*self.states, *self.other_checkpoints)
        return bool(times) and all(file.written_at <= max(times) for file in complete)


def modified_at(status: os.stat_result) -> float:
    """Return a file's time, equal to its `written_at`. `st_mtime` is rounded in another way."""
    return status.st_mtime_ns / 1e9


def stamp_from(status: os.stat_result) -> Stamp:
    return status.st_mtime_ns, status.st_size, status.st_ctime_ns


def stamp_of(path: str) -> Stamp | None:
    try:
        return stamp_from(os.stat(path))
    except OSError:
        return None
