"""What a format of log declares: how its files are found, whose they are, and how they are read."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import ClassVar, Protocol

from msgspec import Struct

from watcher.files.content import read_utf8
from watcher.files.run_files import File, Stamp, stamp_of
from watcher.files.values import NON_FINITE
from watcher.logs.cursor import LogCursor
from watcher.logs.parser import Parser, ParserOptions
from watcher.logs.tailer import ByteTailer, Tailer

HEAD_BYTES = 16384
LEFT_BEHIND_SECONDS = 60.0  # a log that is newer than another by more is from a later launch


class Head(Struct, frozen=True, gc=False):
    """What the start of a file shows."""

    is_log: bool
    may_become_log: bool = False  # it is too short to tell, so it is watched until it grows
    is_final: bool = True  # more of the file would change nothing here
    output_dir: str | None = None  # the folder that the job saves to, as the job named it
    by_trainer: bool = False
    first_steps: tuple[int, ...] = ()  # of its first two losses, if it is in Lightning's folder
    parts: tuple[str, ...] = ()  # of a file that holds many runs: a path below it for each


class Folders(Protocol):
    """What a scan knows of the folders around a log."""

    def is_searched(self, folder: str) -> bool: ...

    def is_run(self, folder: str) -> bool:
        """Return whether the folder's own contents make it a run."""

    def has_checkpoints(self, folder: str) -> bool: ...

    def logs_in(self, folder: str) -> Sequence[str]:
        """Return the names of the files there that may be logs."""

    def head(self, path: str) -> Head:
        """Return the file's `Format.read_head`, which is remembered from scan to scan."""

    def output_folder(self, output_dir: str, logged_in: str) -> str | None:
        """Return the searched folder that a log in `logged_in` means by `output_dir`."""

    def note_saves(self, run: str, folder: str) -> None:
        """Note that a run's checkpoints lie in a folder that is not the run's."""


class Format:
    """One kind of log. The defaults suit a text file that is appended to."""

    parser: ClassVar[type[Parser]]
    run_names: ClassVar[tuple[str, ...]] = ()  # a file with such a name makes its folder a run
    names: ClassVar[str] = ""  # a pattern for the other names that a scan gives to `owners`
    paths: ClassVar[str] = ""  # a pattern that tells the format of a log that the user names
    # Folders that are its writer's alone, by name, with a pattern for those in them to search.
    homes: ClassVar[Mapping[str, str]] = {}
    tailer: ClassVar[type[Tailer]] = ByteTailer
    is_text: ClassVar[bool] = True
    is_rewritten: ClassVar[bool] = False  # its writer replaces it in place, with the rows it had
    is_always_training: ClassVar[bool] = False  # so it may lead before it has a loss
    is_fallback: ClassVar[bool] = False  # it is read only where no other log has a loss
    unreadable_head: ClassVar[Head] = Head(is_log=False, is_final=False)
    # Bytes that are worth reading before their turn. They only hasten the read: the rules judge.
    urgent: ClassVar[tuple[bytes, ...]] = (*NON_FINITE, rb'loss": ?(?:0(?:\.0+)?[,}]|null)')

    def owners(
        self, folder: str, names: Sequence[str], around: Folders
    ) -> Iterator[tuple[str, str]]:
        """Yield the run and the path of each of these files that is a log."""
        return iter(())

    def own_folders(self, folder: str) -> Collection[str]:
        """Return the folders beside such a log that are its writer's, and are not searched."""
        return ()

    def read_head(self, log: "Log", known: int) -> Head:
        """Return what `owners` must know of a file. Raises BadFile or OSError.

        `known` is the size that the file had when this was last asked.
        """
        return Head(is_log=True)

    def recognizes(self, start: bytes) -> bool:
        """Return whether a file whose name tells nothing is of this format, by its first bytes."""
        return False

    def logs_with(self, path: str) -> list[str]:
        """Return the logs that a file holds or is a part of, if it is not itself one."""
        return []

    def choose(self, files: Sequence[File]) -> Sequence[File]:
        """Return those of one run's files of this format that are read."""
        return files

    def stamp(self, path: str) -> Stamp | None:
        """Return a stamp that changes whenever the log does, or `None` if the log is gone."""
        return stamp_of(path)

    def read(self, path: str, offset: int, count: int) -> bytes:
        """Return the bytes for the parser. Raises BadFile or OSError."""
        return read_utf8(path, offset, count)

    def series(self, names: Sequence[str], has_loss: Callable[[str], bool]) -> list[list[str]]:
        """Group one run's files of this format into logs, each with its files in order."""
        return [[name] for name in names]

    def options(self, name: str, others: Collection[str], options: ParserOptions) -> ParserOptions:
        """Return the options for one file, given the names of all the run's logs."""
        return options


class TrackerFormat(Format):
    """The record of one launch that an experiment tracker keeps, apart from the job's folder."""

    is_text = False

    def read_head(self, log: "Log", known: int) -> Head:
        tailer = log.open(LogCursor())
        tailer.read_portion(stop=lambda cursor: cursor.launch > 0)
        cursor = tailer.parser.cursor
        if not (cursor.launch or tailer.has_more):  # its config may be yet to come
            return Head(is_log=False, may_become_log=not cursor.failure, is_final=False)
        return Head(is_log=True, output_dir=cursor.output_dir, by_trainer=cursor.by_trainer)

    def choose(self, files: Sequence[File]) -> Sequence[File]:
        """Keep the latest launch. The checkpoints hold the rows of those before."""
        return [max(files, key=lambda file: file.stamp)]

    def tied(self, own: str, log: str, around: Folders) -> Iterator[tuple[str, str]]:
        """Yield the log with the run that its config names, or else with the run `own`.

        The trials of a plain script often share one folder, so that is not taken for their run.
        """
        head = around.head(log)
        if not head.is_log:
            return
        folder = head.output_dir and around.output_folder(head.output_dir, os.path.dirname(log))
        if folder and (head.by_trainer or around.is_run(folder)):
            yield folder, log
            return
        if folder:
            around.note_saves(own, folder)
        yield own, log


class Log(Struct, frozen=True):
    """One log: files of one format that follow one another. Only the last still grows."""

    names: tuple[str, ...]
    files: tuple[File, ...]
    format: Format
    options: ParserOptions

    @property
    def name(self) -> str:
        return self.names[-1]

    @property
    def file(self) -> File:
        return self.files[-1]

    def open(self, cursor: LogCursor) -> Tailer:
        return self.format.tailer(self, cursor)
