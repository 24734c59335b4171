"""Which watched path a run belongs to, and what it is called."""

import os
from collections.abc import Callable, Sequence
from operator import itemgetter

from msgspec.structs import replace

from watcher.files.names import SKIPPED
from watcher.model.paths import WILDCARD, fixed_part, parts_of, prefixes_matching
from watcher.settings import Settings, Watch


def watch_of(settings: Settings, *paths: str) -> Watch:
    """Return the settings for a run, given the paths by which it is known, the real one last.

    The config may know the run through a link, or not list it at all.
    """
    listed = [each for each in settings.watch if each.path != os.sep]
    for path in paths:
        if watch := watch_for(path, listed):
            return watch
    resolved = [replace(each, path=os.path.realpath(each.path)) for each in listed]
    unlisted = Watch(path=os.sep, rules=settings.rules, custom_rules=settings.custom_rules)
    return watch_for(paths[-1], resolved) or watch_for(os.sep, settings.watch) or unlisted


def watch_for(
    path: str, watches: Sequence[Watch], is_link: Callable[[str], bool] = os.path.islink
) -> Watch | None:
    """Return, of the watches that cover the path, the one that names most of it, most exactly."""
    parts = parts_of(path)

    def stops(at: int) -> bool:
        """Stop `**` where a scan stops, or a run is left to a path that never finds it."""
        return parts[at] in SKIPPED or is_link(os.path.join("/", *parts[: at + 1]))

    covering = [
        ((named, -len(WILDCARD.findall(watch.path))), watch)
        for watch in watches
        for _, named in prefixes_matching(parts_of(watch.path), parts, stops)
    ]
    return max(covering, key=itemgetter(0))[1] if covering else None


def name_of(path: str, pattern: str) -> str:
    """Return the run's path below the fixed part of what is watched."""
    parts = parts_of(path)
    fixed = parts_of(fixed_part(pattern))
    below = parts[len(fixed) :] if parts[: len(fixed)] == fixed else []
    return "/".join(below) or os.path.basename(path) or path
