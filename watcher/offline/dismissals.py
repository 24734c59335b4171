"""The incidents of a run that somebody has told a watcher are false alarms."""

import contextlib

from watcher.config.errors import ConfigError
from watcher.config.locate import find_config, settings_from, side_state_dirs
from watcher.engine.ledger import Entry
from watcher.settings import Settings
from watcher.store.errors import StateError


def dismissed_in(run: str, settings: Settings | None) -> list[Entry]:
    """With no settings, it looks wherever `watcher ack` does, so that the two agree.

    State that cannot be read frees no checkpoint, which is the safe side.
    """
    try:
        found = settings or settings_from(find_config(), everywhere=True)
    except ConfigError:
        found = None
    state_dir = found.state_dir if found else None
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
