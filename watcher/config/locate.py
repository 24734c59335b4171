"""Answers which config applies, and where watchers keep their state. Every command asks here."""

import contextlib
import glob
import os
import re
import shlex
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import platformdirs
from msgspec.structs import replace

from watcher.config.errors import ConfigError
from watcher.config.paths import default_state_dir
from watcher.config.watch_paths import watch_for
from watcher.model.paths import fixed_part, is_under
from watcher.rules.catalog import Rules
from watcher.settings import Settings, Watch

DEFAULT_NAME = "watcher.yaml"
NO_CONFIG = "there is no ./watcher.yaml and no user unit; give --config FILE"
_DATABASE = "state.db"
_RECENT = 3 * 86400.0


class StateFolder(NamedTuple):
    path: str
    command: str  # `watcher watch` or `watcher run`; empty for the daemon of a config
    is_recent: bool = True


def look_up(
    named: str | None, note: Callable[[str], None], *, about: Sequence[str] = ()
) -> Settings:
    """Return the settings of the named config, or of one that is found, or the defaults.

    A named config applies to every path. One that is found applies only to the paths that it
    watches, so that a command agrees with the daemon's alerts. `about` are the paths that the
    command was given: it can do without a found config, so that one's errors are only noted.
    Secrets are left blank. Raises ConfigError.
    """
    path = named or find_config()
    defaults = Settings(watch=(), state_dir=default_state_dir())
    if path is None:
        return defaults
    from watcher.config.load import read_config  # YAML is loaded only when needed

    try:
        settings = read_config(path, secrets=False, everywhere=True).settings
    except ConfigError:
        if named or not about:
            raise
        note(f"ignoring {path}, which has errors")
        return defaults
    if named:
        return settings
    listed = tuple(each for each in settings.watch if each.path != os.sep) or settings.watch
    if not about or any(_bears_on(each, listed) for each in about):
        note(f"using {path}")
    return replace(settings, watch=listed, rules=Rules(), custom_rules=())


def state_folders(settings: Settings, *, unconfigured: bool = True) -> list[StateFolder]:
    """Return the folders that hold a state: the daemon's, and then the others, newest first.

    `unconfigured` adds those that `watcher watch` and `watcher run` use when they have no config.
    """
    patterns = [f"{glob.escape(settings.state_dir)}/run-*"]
    if unconfigured:
        patterns += [f"{glob.escape(default_state_dir())}/{name}-*" for name in ("watch", "run")]
    written = {}
    for pattern in patterns:
        for file in glob.glob(f"{pattern}/{_DATABASE}"):
            with contextlib.suppress(OSError):
                written[os.path.dirname(file)] = os.path.getmtime(file)
    has_daemon = os.path.exists(os.path.join(settings.state_dir, _DATABASE))
    folders = [StateFolder(settings.state_dir, "")] if has_daemon else []
    for folder in sorted(written, key=written.__getitem__, reverse=True):
        command = f"watcher {os.path.basename(folder).partition('-')[0]}"
        folders.append(StateFolder(folder, command, time.time() - written[folder] < _RECENT))
    return folders


def _bears_on(path: str, watches: Sequence[Watch]) -> bool:
    """Return whether the path lies in a watched one, or holds one."""
    return any(
        watch_for(each, watches) or any(is_under(fixed_part(w.path), each) for w in watches)
        for each in (os.path.abspath(path), os.path.realpath(path))
    )


def find_config() -> str | None:
    """Return the path of `./watcher.yaml`, or else of the config of the user's systemd unit."""
    if os.path.isfile(DEFAULT_NAME):
        return os.path.join(os.curdir, DEFAULT_NAME)
    home = platformdirs.user_config_dir()
    unit = os.path.join(home, "systemd", "user", "watcher.service")
    named = None
    for file in (unit, *sorted(glob.glob(f"{glob.escape(unit)}.d/*.conf"))):
        with contextlib.suppress(OSError, ValueError), open(file, encoding="utf-8") as text:
            for line in text.read().replace("\\\n", " ").splitlines():
                named = _config_in(line, home) or named
    candidates = (named, os.path.join(home, "watcher", DEFAULT_NAME))  # that of the shipped unit
    return next((each for each in candidates if each and os.path.isfile(each)), None)


def _config_in(line: str, config_home: str) -> str | None:
    key, _, command = line.partition("=")
    if key.strip() != "ExecStart":
        return None
    words = [part for word in shlex.split(command) for part in _without_equals(word)]
    if "--config" not in words[:-1]:
        return None
    meanings = {"%h": os.path.expanduser("~"), "%E": config_home, "%%": "%", "$$": "$"}
    path = re.sub(r"%[hE%]|\$\$", lambda m: meanings[m[0]], words[words.index("--config") + 1])
    return os.path.join(meanings["%h"], path)  # where a user unit starts


def _without_equals(word: str) -> list[str]:
    return word.split("=", 1) if word.startswith("--config=") else [word]
