"""The settings for a command about some runs."""

from watcher.cli.stderr import note
from watcher.config.locate import look_up
from watcher.settings import Settings


def settings_for(run: str, config: str | None) -> Settings:
    return look_up(config, note, about=[run])
