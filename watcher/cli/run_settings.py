"""The settings for a command about one run, so that it agrees with the daemon's alerts."""

import os

from watcher.cli.stderr import say
from watcher.config.errors import ConfigError
from watcher.config.locate import find_config, settings_from
from watcher.config.watch_paths import watch_for
from watcher.settings import Settings


def settings_for(run: str, config: str | None) -> Settings | None:
    """A config that was not asked for counts only if it watches this run."""
    if config or not (found := find_config()):
        return settings_from(config)
    try:
        settings = settings_from(found)
    except ConfigError:
        say(f"note: ignoring {found}, which has errors")
        return None
    paths = (os.path.abspath(run), os.path.realpath(run))
    if not (settings and any(watch_for(path, settings.watch) for path in paths)):
        return None
    say(f"note: using {found}")
    return settings
