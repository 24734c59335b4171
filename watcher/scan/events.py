"""File events, which are hints to look sooner. They get lost, so nothing may depend on one."""

from collections.abc import Callable, Collection
from enum import Enum, auto

import structlog
from msgspec import Struct

log = structlog.get_logger()


class Interest(Enum):
    """What a path is watched for. No folder reports mere writes, as saving weights makes many."""

    FOLDER = auto()  # entries that come and go, and files that are closed after a write
    ENTRIES = auto()  # only the former, for a folder whose files are watched one by one
    REWRITE = auto()  # the file is closed after a write
    NEXT_WRITE = auto()  # one write, since a log may never be closed


class Event(Struct, frozen=True, gc=False):
    path: str  # that is watched
    name: str  # of the entry; empty if the event is about the path itself
    removed: bool


class FileEvents:
    """Watches paths for events. This base hears none, which leaves everything to the scans."""

    @property
    def watched(self) -> Collection[str]:
        """The paths that are watched. Another thread may remove one at any time."""
        return ()

    def watch(self, path: str, interest: Interest, identity: int = 0) -> bool:
        """Watch a path, and return whether it was not watched like this before.

        Another `identity` means that the path was replaced.
        """
        return False

    def unwatch(self, paths: Collection[str]) -> None:
        """Stop watching these paths."""


def open_events(matters: Callable[[str], bool], wake: Callable[[Event | None], None]) -> FileEvents:
    """Have `wake` told of folders and of the files that matter, or `None` if events were lost."""
    try:
        from watcher.scan.inotify import InotifyEvents
    except Exception as error:  # another release of watchdog may lack any part of its module
        warn_of_no_events(error)
        return FileEvents()
    return InotifyEvents(matters, wake)


def warn_of_no_events(error: Exception, **details: str) -> None:
    log.warning("no file events; changes show at each scan", cause=str(error), **details)
