"""File events from the kernel, through a private module of watchdog.

watchdog's observers watch a whole tree or spend a thread on each folder, so this uses the inotify
layer below them, and watches exactly the paths that it is given.
"""

import contextlib
import os
from collections.abc import Callable, Collection

from watchdog.observers.inotify_c import (
    CallbackId,
    InotifyEvent,
    InotifyFD,
    Mask,
    WatchDescriptor,
)
from watchdog.observers.inotify_c import InotifyConstants as Flag

from watcher.scan.events import Event, FileEvents, Interest, warn_of_no_events

_GONE = Flag.IN_MOVE_SELF | Flag.IN_DELETE_SELF
_ENTRIES = Flag.IN_CREATE | Flag.IN_MOVE | Flag.IN_DELETE | _GONE
_MASKS = {
    Interest.FOLDER: _ENTRIES | Flag.IN_CLOSE_WRITE,
    Interest.ENTRIES: _ENTRIES,
    Interest.REWRITE: Flag.IN_CLOSE_WRITE | _GONE,
    Interest.NEXT_WRITE: Flag.IN_MODIFY | Flag.IN_ONESHOT | _GONE,
}


class InotifyEvents(FileEvents):
    def __init__(
        self, matters: Callable[[str], bool], wake: Callable[[Event | None], None]
    ) -> None:
        self.matters = matters
        self.wake = wake
        self.watches: dict[str, _Watch] = {}
        self._warned = False

    @property
    def watched(self) -> Collection[str]:
        return self.watches

    def watch(self, path: str, interest: Interest, identity: int = 0) -> bool:
        before = self.watches.get(path)
        if before and (before.interest, before.identity) == (interest, identity):
            return False
        # One that fails is kept too, or each look would try again.
        watch = self.watches[path] = _Watch(self, path, interest, identity)
        try:
            # All scanners share one lock, so a mount that hangs must be met before it is taken.
            handle = os.open(path, os.O_PATH)
            try:
                through = b"/proc/self/fd/%d" % handle
                watch.descriptor = InotifyFD.get_instance().add_callback(
                    through, Mask(_MASKS[interest]), watch, CallbackId(id(watch))
                )
            finally:
                os.close(handle)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            self.watches.pop(path, None)
        except Exception as error:  # out of watches, instances or threads, or watchdog has changed
            if not self._warned:
                warn_of_no_events(error, at=path)
            self._warned = True
        if before:
            before.remove()
        return watch.descriptor is not None

    def unwatch(self, paths: Collection[str]) -> None:
        for path in paths:
            if watch := self.watches.pop(path, None):
                watch.remove()


class _Watch:
    """Hears the events of one path. watchdog calls it from a thread of its own."""

    __slots__ = ("descriptor", "events", "identity", "interest", "path")

    def __init__(self, events: InotifyEvents, path: str, interest: Interest, identity: int) -> None:
        self.events, self.path, self.interest, self.identity = events, path, interest, identity
        self.descriptor: WatchDescriptor | None = None

    def remove(self) -> None:
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):
                InotifyFD.get_instance().remove_callbacks([(descriptor, CallbackId(id(self)))])

    def on_event(self, event: InotifyEvent) -> None:
        name, gone = os.fsdecode(event.name), bool(event.mask & _GONE)
        if gone or self.interest is Interest.NEXT_WRITE:
            self._forget()
        if gone and self.interest is not Interest.NEXT_WRITE:
            self.remove()
        if not name or event.is_directory or self.events.matters(name):
            removed = gone or bool(event.mask & (Flag.IN_DELETE | Flag.IN_MOVED_FROM))
            self.events.wake(Event(self.path, name, removed))

    def on_watch_deleted(self, wd: WatchDescriptor) -> None:
        self._forget()

    def on_queue_overflow(self) -> None:
        if self.interest is Interest.NEXT_WRITE:  # its one event may be among those lost
            self._forget()
            self.remove()

    def on_events_lost(self) -> None:
        self.events.wake(None)

    def _forget(self) -> None:
        if self.events.watches.get(self.path) is self:
            self.events.watches.pop(self.path, None)
