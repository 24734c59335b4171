"""File events, as hints to look sooner. They get lost, so nothing may depend on one."""

import contextlib
import os
from collections.abc import Callable, Collection

import structlog
from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver, ObservedWatch

from watcher.sources.files import status_of

MAX_FOLDERS = 64  # each costs a thread; the rest are left to the sweep

# Leaving out "modified" keeps the kernel quiet while gigabytes of weights are written.
# The folder events let watchdog follow folders as they come and go.
_WANTED: list[type[events.FileSystemEvent]] = [
    events.FileClosedEvent,
    events.FileCreatedEvent,
    events.FileMovedEvent,
    events.DirCreatedEvent,
    events.DirMovedEvent,
    events.DirDeletedEvent,
    events.EventsLostEvent,
]

log = structlog.get_logger()


class FileEvents(events.FileSystemEventHandler):
    """Calls `wake` with the path of a file that has one of the `names`, or `None` for anything."""

    def __init__(self, names: Collection[str], wake: Callable[[str | None], None]) -> None:
        self._names = names
        self._wake = wake
        self._observer: BaseObserver | None = None
        self._watches: dict[str, tuple[tuple[int, int], ObservedWatch | None]] = {}

    def dispatch(self, event: events.FileSystemEvent) -> None:
        path = os.fsdecode(event.dest_path or event.src_path)
        if isinstance(event, events.EventsLostEvent):
            self._wake(None)
        elif os.path.basename(path) in self._names:
            self._wake(path)

    def follow(self, folders: Collection[str]) -> bool:
        """Watch just these, renewing any that was replaced. Returns whether one is new."""
        parents = {os.path.dirname(path) for path in folders}
        if len(folders) > MAX_FOLDERS and len(parents) == 1:  # as with `runs/*`
            folders = parents
        wanted = {path: key for path in sorted(folders)[:MAX_FOLDERS] if (key := _identity(path))}
        emitters = self._observer.emitters if self._observer else set()
        alive = {emitter.watch for emitter in emitters if emitter.is_alive()}
        for path, (identity, watch) in list(self._watches.items()):
            if wanted.get(path) != identity or (watch and watch not in alive):
                del self._watches[path]
                if watch and self._observer:
                    with contextlib.suppress(KeyError, OSError):
                        self._observer.unschedule(watch)
        added = [path for path in wanted if path not in self._watches]
        for path in added:
            self._watches[path] = wanted[path], self._schedule(path)
        return bool(added)

    def close(self) -> None:
        if self._observer:
            self._observer.stop()

    def _schedule(self, path: str) -> ObservedWatch | None:
        try:
            if self._observer is None:
                observer = Observer()
                observer.start()
                self._observer = observer
            return self._observer.schedule(self, path, recursive=True, event_filter=_WANTED)
        except (OSError, RuntimeError) as error:  # out of watches, instances or threads
            log.warning("no file events; changes show at each sweep", root=path, cause=str(error))
            return None


def _identity(path: str) -> tuple[int, int] | None:
    status = status_of(path)
    return (status.st_dev, status.st_ino) if status else None
