"""What a format of log declares: how its files are found, whose they are, and how they are read."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import ClassVar, Protocol

from msgspec import Struct

from watcher.files.content import read_utf8
from watcher.files.run_files import File, Stamp, stamp_of
from watcher.files.values import NON_FINITE
from watcher.logs.parser import Parser, ParserOptions

HEAD_BYTES = 16384


class Head(Struct, frozen=True, gc=False):
    """What the start of a file shows."""

    is_log: bool
    may_become_log: bool = False  # it is too short to tell, so it is watched until it grows
    is_final: bool = True  # more of the file would change nothing here
    output_dir: str | None = None  # the folder that the job saves to, as the job named it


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


class Format:
    """One kind of log. The defaults suit a text file that is appended to."""

    parser: ClassVar[type[Parser]]
    run_names: ClassVar[tuple[str, ...]] = ()  # a file with such a name makes its folder a run
    names: ClassVar[str] = ""  # a pattern for the other names that a scan gives to `owners`
    suffixes: ClassVar[tuple[str, ...]] = ()  # these tell the format of a file that the user names
    start: ClassVar[bytes] = b""  # a pattern for the first bytes, which tells it failing a name
    is_text: ClassVar[bool] = True
    is_rewritten: ClassVar[bool] = False  # its writer replaces it in place, with the rows it had
    is_always_training: ClassVar[bool] = False  # so it may lead before it has a loss
    unreadable_head: ClassVar[Head] = Head(is_log=False, is_final=False)
    # Bytes that are worth reading before their turn. They only hasten the read: the rules judge.
    urgent: ClassVar[tuple[bytes, ...]] = (*NON_FINITE, rb'loss": ?(?:0(?:\.0+)?[,}]|null)')

    def owners(
        self, folder: str, names: Sequence[str], around: Folders
    ) -> Iterator[tuple[str, str]]:
        """Yield the run and the path of each of these files that is a log."""
        return iter(())

    def read_head(self, path: str, size: int) -> Head:
        """Return what `owners` must know of a file's content. Raises BadFile or OSError."""
        return Head(is_log=True)

    def recognizes(self, path: str) -> bool:
        """Return whether the file starts as this format does. Raises BadFile or OSError."""
        return bool(self.start and re.match(self.start, self.read(path, 0, 4096)))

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
