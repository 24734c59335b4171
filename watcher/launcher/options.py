"""What `watcher run` was asked to do, and the settings that follow."""

import glob
import os
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from watcher.config.load import read_config, settings_for_folders
from watcher.config.watch_paths import watch_for
from watcher.settings import Settings, Watch
from watcher.store import lock


class Options(Struct, frozen=True, kw_only=True):
    command: Sequence[str]
    settings: Settings  # the last of its watches covers every folder
    own_destinations: tuple[str, ...] = ()  # given by --notify alone, so no daemon knows them
    restarts: int = 0
    lr_scale: float | None = None
    resume_with: str | None = None  # empty if the command resumes unasked
    obstacle: str | None = None  # why no restart would be safe

    @property
    def heals(self) -> bool:
        return self.restarts > 0 and not self.obstacle


def load_settings(config: str | None, urls: Sequence[str]) -> tuple[Settings, tuple[str, ...]]:
    """With the names of the destinations that these URLs add to a config. Raises ConfigError."""
    plain = settings_for_folders([os.sep], urls)
    if config is None:
        return replace(plain, state_dir=os.path.dirname(plain.state_dir)), ()
    settings = read_config(config, secrets=True, everywhere=True).settings
    taken = {each.name for each in settings.destinations}
    configured = {each.url for each in settings.destinations}
    added = [
        replace(each, name=f"{each.name} (--notify)") if each.name in taken else each
        for each in plain.destinations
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


def watch_of(folder: str, settings: Settings) -> Watch:
    """The config's settings for this folder alone."""
    return replace(_covering(folder, settings), path=glob.escape(folder))


def has_daemon(settings: Settings, folder: str | None = None) -> bool:
    """Whether a daemon runs on the same config; with `folder`, one that watches it."""
    covers = folder is None or _covering(folder, settings).path != os.sep
    return bool(settings.config_file) and covers and lock.is_held(settings.state_dir)


def _covering(folder: str, settings: Settings) -> Watch:
    """The job reports the real path, and the config may know it through a link."""
    real = [replace(each, path=os.path.realpath(each.path)) for each in settings.watch]
    return watch_for(folder, real) or settings.watch[-1]
