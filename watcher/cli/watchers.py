"""The watchers that `status`, `incidents`, `ack` and `silence` are about."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Literal, NamedTuple

from watcher.cli.stderr import say
from watcher.config.locate import NO_CONFIG, find_config, settings_from, side_state_dirs
from watcher.model.status import RunStatus
from watcher.present.names import with_distinct_names
from watcher.settings import Settings
from watcher.store.database import FILE_NAME
from watcher.store.errors import StateError
from watcher.store.fleet import StoredFleet
from watcher.store.store import Store


class Watcher(NamedTuple):
    command: str  # `watcher watch` or `watcher run`; empty for the daemon of a config
    settings: Settings | None
    fleet: StoredFleet
    state_dir: str


@contextmanager
def open_watchers(
    config: str | None, role: Literal["reader", "writer"] = "reader"
) -> Iterator[list[Watcher]]:
    """That of the config that was named, or else all that can be found. Running ones come first."""
    found = _find(config)
    if not found:
        raise StateError(f"no `watcher watch` or `watcher run` has been here, and {NO_CONFIG}")
    with ExitStack() as stores:
        watchers = []
        for command, settings, folder in found:
            try:
                store = stores.enter_context(Store(folder, role))
            except StateError as error:
                if len(found) == 1 or not command:
                    raise
                say(f"note: {error}")
            else:
                watchers.append(Watcher(command, settings, StoredFleet(store), folder))
        if not watchers:
            raise StateError("no state folder could be read")
        yield sorted(watchers, key=lambda each: not each.fleet.health().running)


def _find(config: str | None) -> list[tuple[str, Settings | None, str]]:
    path = config or find_config()
    if path and not config:
        say(f"note: using {path}")
    settings = settings_from(path, everywhere=True)
    others = side_state_dirs(settings.state_dir if settings else None, unconfigured=not config)
    found: list[tuple[str, Settings | None, str]] = []
    if settings and (not others or os.path.exists(os.path.join(settings.state_dir, FILE_NAME))):
        found.append(("", settings, settings.state_dir))
    for folder, recent in others:
        if recent or not found:
            command = os.path.basename(folder).partition("-")[0]
            found.append((f"watcher {command}", settings, folder))
    return found


def all_runs(
    watchers: Sequence[Watcher], in_brief_before: float | None = None
) -> tuple[list[RunStatus], set[str]]:
    """Each run once, as its freshest watcher knows it. Also the paths that nothing watches now."""
    healths = [(each.fleet.health(), each.fleet) for each in watchers]
    healths.sort(key=lambda pair: (pair[0].running, pair[0].swept_at or 0.0))
    runs: dict[str, RunStatus] = {}
    watched: set[str] = set()
    for health, fleet in healths:
        known = {run.run: run for run in fleet.runs(in_brief_before=in_brief_before)}
        runs |= known
        watched.update(known if health.running else ())
    merged = list(runs.values())
    return with_distinct_names(merged) if healths[1:] else merged, runs.keys() - watched
