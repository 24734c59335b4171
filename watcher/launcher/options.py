"""What `watcher run` was asked to do, and the settings that follow."""

import glob
import os
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from watcher.config.locate import look_up
from watcher.config.paths import default_state_dir
from watcher.config.urls import destinations_for
from watcher.config.watch_paths import watch_of
from watcher.settings import Settings, Watch
from watcher.store import lock


class Options(Struct, frozen=True, kw_only=True):
    command: Sequence[str]
    settings: Settings  # one of its watches covers every folder
    own_destinations: tuple[str, ...] = ()  # given by --notify alone, so no daemon knows them
    restarts: int = 0
    lr_scale: float | None = None
    resume_with: str | None = None  # empty if the command resumes unasked
    obstacle: str | None = None  # why no restart would be safe

    @property
    def heals(self) -> bool:
        return self.restarts > 0 and not self.obstacle


def load_settings(config: str | None, urls: Sequence[str]) -> tuple[Settings, tuple[str, ...]]:
    """Return the settings, and the names of the destinations that the URLs add to a config.

    A config that is only found says how to judge the folders that it watches. Its destinations
    and actions are its daemon's. Raises ConfigError.
    """
    given = destinations_for(urls)
    if config is None:
        found = look_up(None, lambda _: None, about=[os.sep]).watch
        judging = [
            Watch(
                path=each.path, rules=each.rules, custom_rules=each.custom_rules, layout=each.layout
            )
            for each in found
        ]
        watches = (*judging, Watch(path=os.sep))
        return Settings(watch=watches, state_dir=default_state_dir(), destinations=given), ()
    from watcher.config.load import read_config  # YAML is loaded only when needed

    settings = read_config(config, secrets=True, everywhere=True).settings
    taken = {each.name for each in settings.destinations}
    configured = {each.url for each in settings.destinations}
    added = [
        replace(each, name=f"{each.name} (--notify)") if each.name in taken else each
        for each in given
    ]
    names = tuple(each.name for each in added)
    merged = replace(
        settings,
        destinations=(*settings.destinations, *added),
        watch=tuple(
            each if each.notify is None else replace(each, notify=each.notify + names)
            for each in settings.watch
        ),
    )
    return merged, tuple(each.name for each in added if each.url not in configured)


def folder_watch(folder: str, settings: Settings) -> Watch:
    """Return the config's settings for this folder alone."""
    return replace(watch_of(settings, folder), path=glob.escape(folder))


def has_daemon(settings: Settings, folder: str | None = None) -> bool:
    """Return whether a daemon runs on the same config; with `folder`, one that watches it."""
    covers = folder is None or watch_of(settings, folder).path != os.sep
    return bool(settings.config_file) and covers and lock.is_held(settings.state_dir)
