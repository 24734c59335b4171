"""The runs and the rule that `ack` and `silence` were given."""

import os
from collections.abc import Sequence

from watcher.cli.watchers import Watcher
from watcher.model.incident import OWN_RULE_NAMES
from watcher.rules.catalog import BY_NAME


def run_glob(argument: str) -> str:
    """Runs are known by their real paths."""
    relative = argument in (".", "..") or argument.startswith(("./", "../"))
    is_folder = os.path.isabs(argument) and os.path.isdir(argument)
    return os.path.realpath(argument) if relative or is_folder else argument


def unknown_rule(rule: str | None, watchers: Sequence[Watcher]) -> str | None:
    if rule is None:
        return None
    watches = [watch for each in watchers if each.settings for watch in each.settings.watch]
    custom = [each.name for watch in watches for each in watch.custom_rules]
    seen = [i.rule for each in watchers for run in each.fleet.runs() for i in run.incidents]
    known = list(dict.fromkeys([*BY_NAME, *custom, *OWN_RULE_NAMES, *seen]))
    return None if rule in known else f"there is no rule {rule}; choose from {', '.join(known)}"
