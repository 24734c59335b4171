"""The incidents of a run that somebody has told a watcher are false alarms."""

import contextlib

from watcher.config.errors import ConfigError
from watcher.config.locate import find_config, side_state_dirs
from watcher.incidents.ledger import Entry
from watcher.settings import Settings
from watcher.store.errors import StateError


def dismissed_in(run: str, settings: Settings | None) -> list[Entry]:
    """With no settings, it looks wherever `watcher ack` does, so that the two agree.

    State that cannot be read frees no checkpoint, which is the safe side.
    """
    state_dir = settings.state_dir if settings else _found_state_dir()
    folders = [folder for folder, _ in side_state_dirs(state_dir, unconfigured=not settings)]
    dismissed = []
    for folder in filter(None, [state_dir, *folders]):
        from watcher.store.fleet import StoredFleet  # SQLite is loaded only when needed
        from watcher.store.store import Store

        with contextlib.suppress(StateError), Store(folder, "reader") as store:
            known = StoredFleet(store).run(run)
            entries = known.ledger.entries if known else []
            dismissed += [each for each in entries if each.dismissed and not each.dropped]
    return dismissed


def _found_state_dir() -> str | None:
    if config := find_config():
        from watcher.config.load import read_config

        with contextlib.suppress(ConfigError):
            return read_config(config, secrets=False, everywhere=True).settings.state_dir
    return None
