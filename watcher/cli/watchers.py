"""The watchers, runs and rule that `status`, `incidents`, `ack` and `silence` are about."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Literal, NamedTuple

from watcher.cli.stderr import note
from watcher.config.locate import NO_CONFIG, StateFolder, look_up, state_folders
from watcher.model.incident import OWN_RULE_NAMES
from watcher.model.status import RunStatus
from watcher.present.statuses import with_distinct_names
from watcher.rules.catalog import BY_NAME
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


def run_glob(argument: str) -> str:
    """Return the argument as a glob for runs, which are known by their real paths."""
    relative = argument in (".", "..") or argument.startswith(("./", "../"))
    is_folder = os.path.isabs(argument) and os.path.isdir(argument)
    return os.path.realpath(argument) if relative or is_folder else argument


def unknown_rule(rule: str | None, watchers: Sequence[Watcher]) -> str | None:
    if rule is None:
        return None
    watches = [watch for each in watchers for watch in each.settings.watch]
    custom = [each.name for watch in watches for each in watch.custom_rules]
    seen = [i.rule for each in watchers for run in each.fleet.runs() for i in run.incidents]
    known = list(dict.fromkeys([*BY_NAME, *custom, *OWN_RULE_NAMES, *seen]))
    return None if rule in known else f"there is no rule {rule}; choose from {', '.join(known)}"
