"""The incidents of a run that somebody has told a watcher are false alarms."""

import contextlib

from watcher.config.locate import state_folders
from watcher.config.paths import default_state_dir
from watcher.engine.ledger import Entry
from watcher.settings import Settings
from watcher.store.errors import StateError


def dismissed_in(run: str, settings: Settings | None) -> list[Entry]:
    """Look wherever `watcher ack` writes. State that cannot be read dismisses nothing."""
    dismissed = []
    for folder in state_folders(settings or Settings(watch=(), state_dir=default_state_dir())):
        from watcher.store.fleet import StoredFleet  # SQLite is loaded only when needed
        from watcher.store.store import Store

        with contextlib.suppress(StateError), Store(folder.path, "reader") as store:
            known = StoredFleet(store).run(run)
            entries = known.ledger.entries if known else []
            dismissed += [each for each in entries if each.dismissed and not each.dropped]
    return dismissed
