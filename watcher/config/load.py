"""From a config file, or from the command line, to frozen settings."""

import hashlib
import os
from collections.abc import Sequence
from typing import NamedTuple

from watcher.config import document
from watcher.config.convert import Converter
from watcher.config.document import read_document
from watcher.config.endpoints import Endpoints
from watcher.config.errors import ConfigError
from watcher.config.paths import absolute, default_state_dir, watch_pattern
from watcher.config.shape import ConfigFile
from watcher.config.urls import check_urls, destinations_for
from watcher.config.watches import Watches
from watcher.settings import Settings, Watch


class Config(NamedTuple):
    """The settings, and the environment variables that they rest on."""

    settings: Settings
    path_variables: set[str]
    other_variables: set[str]  # their values may be secret


def load_config(path: str, *, secrets: bool = True) -> Settings:
    """Return a config file's settings. Raises `ConfigError` with every problem.

    With `secrets=False`, a secret that is not at hand is blank instead of an error, and Apprise
    URLs go unchecked: enough for commands that send nothing.
    """
    return read_config(path, secrets=secrets).settings


def read_config(path: str, *, secrets: bool, everywhere: bool = False) -> Config:
    """Load a config as `load_config` does, and note the variables that it uses.

    With `everywhere`, `watch` is optional and includes `/`, so that any folder has settings.
    """
    root, problems = read_document(path)
    if everywhere and isinstance(root, document.Mapping):
        listed = root.values.get("watch", document.Sequence(root.line, []))
        entries = listed.items if isinstance(listed, document.Sequence) else [listed]
        paths = [e.values.get("path") if isinstance(e, document.Mapping) else e for e in entries]
        if not any(isinstance(each, document.Scalar) and each.text == os.sep for each in paths):
            entries = [*entries, document.Scalar(root.line, os.sep, False)]
        root.values["watch"] = document.Sequence(listed.line, list(entries))
    base = os.path.dirname(os.path.abspath(path))
    converter = Converter(path, problems, secrets=secrets)
    file = converter.convert(root, ConfigFile)
    endpoints = Endpoints(converter, base)
    destinations = endpoints.destinations(file)
    settings = Settings(
        watch=Watches(converter, base, file, destinations).build(),
        state_dir=absolute(file.state_dir, base) if file.state_dir else default_state_dir(),
        config_file=os.path.abspath(path),
        scan_interval=file.scan_interval,
        remind_after=file.remind_after,
        destinations=destinations,
        rules=file.rules,
        custom_rules=file.custom_rules,
        http=endpoints.http(file.http) if file.http else None,
        heartbeat=endpoints.heartbeat(file.heartbeat) if file.heartbeat else None,
    )
    if problems:
        raise ConfigError(path, problems)
    return Config(settings, converter.path_variables, converter.other_variables)


def settings_for_folders(folders: Sequence[str], urls: Sequence[str]) -> Settings:
    """Return default settings, with a state folder that only this set of folders uses."""
    paths = list(dict.fromkeys(watch_pattern(folder, os.getcwd()) for folder in folders))
    key = hashlib.sha256(b"\0".join(sorted(map(os.fsencode, paths)))).hexdigest()[:16]
    check_urls(urls)
    return Settings(
        watch=tuple(Watch(path=path) for path in paths),
        state_dir=os.path.join(default_state_dir(), f"watch-{key}"),
        destinations=destinations_for(urls),
    )
