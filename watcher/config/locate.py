"""Finds the config and the state folders, for a command that was not told where they are."""

import contextlib
import glob
import os
import re
import shlex
import time

import platformdirs

from watcher.config.paths import default_state_dir
from watcher.settings import Settings

DEFAULT_NAME = "watcher.yaml"
NO_CONFIG = "there is no ./watcher.yaml and no user unit; give --config FILE"
_RECENT = 3 * 86400.0


def find_config() -> str | None:
    """`./watcher.yaml`, else the config of the user's systemd unit."""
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


def settings_from(config: str | None, *, everywhere: bool = False) -> Settings | None:
    """For a command that sends nothing, and so needs no secrets. Raises ConfigError."""
    if not config:
        return None
    from watcher.config.load import read_config  # YAML is loaded only when needed

    return read_config(config, secrets=False, everywhere=everywhere).settings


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


def side_state_dirs(state_dir: str | None, *, unconfigured: bool) -> list[tuple[str, bool]]:
    """The folders that `watcher run` keeps within a config's `state_dir`.

    With `unconfigured`, also those of `watch` and `run` where they had no config. The newest come
    first, each with whether it is recent.
    """
    patterns = [f"{glob.escape(state_dir)}/run-*"] if state_dir else []
    if unconfigured:
        patterns += [f"{glob.escape(default_state_dir())}/{name}-*" for name in ("watch", "run")]
    written = {}
    for pattern in patterns:
        for file in glob.glob(f"{pattern}/state.db"):
            with contextlib.suppress(OSError):
                written[os.path.dirname(file)] = os.path.getmtime(file)
    folders = sorted(written, key=written.__getitem__, reverse=True)
    return [(folder, time.time() - written[folder] < _RECENT) for folder in folders]
