"""The watchers that `status`, `incidents`, `ack` and `silence` are about."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Literal, NamedTuple

from watcher.cli.stderr import note
from watcher.config.locate import NO_CONFIG, StateFolder, look_up, state_folders
from watcher.model.status import RunStatus
from watcher.present.names import with_distinct_names
from watcher.settings import Settings
from watcher.store.errors import StateError
from watcher.store.fleet import StoredFleet
from watcher.store.store import Store


class Watcher(NamedTuple):
    command: str  # `watcher watch` or `watcher run`; empty for the daemon of a config
    settings: Settings
    fleet: StoredFleet
    state_dir: str


@contextmanager
def open_watchers(
    config: str | None, role: Literal["reader", "writer"] = "reader"
) -> Iterator[list[Watcher]]:
    """Open the named config's watchers, or else all that can be found, running ones first."""
    settings = look_up(config, note)
    found = _worth_opening(settings, named=bool(config))
    if not found:
        raise StateError(f"no `watcher watch` or `watcher run` has been here, and {NO_CONFIG}")
    with ExitStack() as stores:
        watchers = []
        for folder, command, _ in found:
            try:
                store = stores.enter_context(Store(folder, role))
            except StateError as error:
                if len(found) == 1 or not command:
                    raise
                note(str(error))
            else:
                watchers.append(Watcher(command, settings, StoredFleet(store), folder))
        if not watchers:
            raise StateError("no state folder could be read")
        yield sorted(watchers, key=lambda each: not each.fleet.health().running)


def _worth_opening(settings: Settings, *, named: bool) -> list[StateFolder]:
    """Return the recent state folders, or else the newest, or else where the daemon's will be."""
    folders = state_folders(settings, unconfigured=not named)
    future = [StateFolder(settings.state_dir, "")] if settings.config_file else []
    return [each for each in folders if each.is_recent] or folders[:1] or future


def all_runs(
    watchers: Sequence[Watcher], in_brief_before: float | None = None
) -> tuple[list[RunStatus], set[str]]:
    """Return each run as its freshest watcher knows it, and the paths that nothing watches now."""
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
