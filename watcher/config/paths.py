"""Where a config's paths lead."""

import glob
import os

import platformdirs


def default_state_dir() -> str:
    from_systemd = os.environ.get("STATE_DIRECTORY", "").split(":")[0]
    return os.path.abspath(from_systemd or platformdirs.user_state_dir("watcher"))


def absolute(path: str, base: str) -> str:
    return os.path.normpath(os.path.join(base, os.path.expanduser(path)))


def watch_pattern(path: str, base: str) -> str:
    """Return an absolute glob. A folder that is really named `runs[1]` is no pattern."""
    literal = absolute(path, base)
    if "[" not in literal:
        return literal
    return glob.escape(literal) if os.path.isdir(literal) else absolute(path, glob.escape(base))
