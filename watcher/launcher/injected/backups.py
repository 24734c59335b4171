"""Protects a run's folder from its own script while the command starts again.

Some scripts empty their output folder at every start, and others refuse one that is not empty.
So the launcher makes a backup before a relaunch, and the job puts it back when training begins.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import suppress

_BACKUP_FOLDER = "_watcher-spare"
_OWN = ("_watcher", "watcher_log")  # how the names of watcher's files begin
_MOST_OTHER_FILES = 10_000  # the output folder may be the whole project


def make(folder: str, checkpoint: str | None) -> str | None:
    """Makes a backup of hard links outside the folder, and returns its path. Raises OSError."""
    names = os.listdir(folder) if os.path.isdir(folder) else []
    if not names:
        return None
    home = os.path.join(_safe_place(folder), _BACKUP_FOLDER)
    os.makedirs(home, exist_ok=True)
    backup = tempfile.mkdtemp(dir=home)
    only_own = all(name.startswith(_OWN) for name in names)
    allowance = _MOST_OTHER_FILES
    try:
        for name in names:
            source, target = os.path.join(folder, name), os.path.join(backup, name)
            if only_own:  # without watcher, the folder would be empty
                os.rename(source, target)
            elif _holds_weights(name) or f"{checkpoint}/".startswith(f"{source}/"):
                _link_or_move(source, target)
            elif name != _BACKUP_FOLDER:
                with suppress(OSError):
                    allowance -= _link(source, target, allowance)
    except OSError:
        put_back(backup, folder)
        raise
    return backup


def put_back(backup: str, folder: str) -> None:
    """Restores what the folder lacks, and removes the backup. Raises OSError.

    If the script deleted no checkpoint, any other file that it deleted, such as a lock, stays so.
    """
    try:
        names = os.listdir(backup)
    except FileNotFoundError:
        return
    os.makedirs(folder, exist_ok=True)
    missing = [name for name in names if not os.path.lexists(os.path.join(folder, name))]
    emptied = any(_holds_weights(name) and not name.startswith(_OWN) for name in missing)
    for name in names:
        source = os.path.join(backup, name)
        if emptied or name.startswith(_OWN) or os.path.isdir(source) or _holds_weights(name):
            _merge(source, os.path.join(folder, name))
    shutil.rmtree(backup)
    with suppress(OSError):
        os.rmdir(os.path.dirname(backup))


def link_checkpoints(source: str, target: str) -> None:
    """Gives a folder the checkpoints of another, as hard links. Raises OSError."""
    os.makedirs(target, exist_ok=True)
    for name in set(os.listdir(source)) - set(os.listdir(target)):
        if name.startswith("checkpoint-"):
            _link(os.path.join(source, name), os.path.join(target, name), float("inf"))


def _holds_weights(name: str) -> bool:
    return name.startswith(("checkpoint", "_watcher-kept", "_watcher-rolled-back")) or (
        name.endswith((".ckpt", ".pt", ".pth", ".safetensors", ".bin"))
    )


def _safe_place(folder: str) -> str:
    """Returns a folder on the same disk that the script is unlikely to empty as well."""
    parent, here = os.path.dirname(folder), os.getcwd()
    above = here if folder.startswith(here + os.sep) else os.path.dirname(parent)
    status = os.stat(above)
    is_ours = status.st_uid == os.getuid() and os.access(above, os.W_OK) and above != os.sep
    return above if is_ours and status.st_dev == os.stat(folder).st_dev else parent


def _link(source: str, target: str, allowance: float) -> int:
    """Links at most `allowance` files of a tree, and returns how many."""
    if allowance <= 0:
        return 0
    if os.path.islink(source) or not os.path.isdir(source):
        os.link(source, target, follow_symlinks=False)
        return 1
    os.mkdir(target)
    count = 0
    for name in os.listdir(source):
        count += _link(os.path.join(source, name), os.path.join(target, name), allowance - count)
    shutil.copystat(source, target)  # Trainer rotates checkpoints by their times
    return count


def _link_or_move(source: str, target: str) -> None:
    """Moves what cannot be linked, since a copy could fill the disk."""
    try:
        _link(source, target, float("inf"))
    except OSError:
        shutil.rmtree(target, ignore_errors=True)
        os.rename(source, target)


def _merge(source: str, target: str) -> None:
    if not os.path.lexists(target):
        os.rename(source, target)
    elif os.path.isdir(target) and os.path.isdir(source) and not os.path.islink(source):
        for name in os.listdir(source):
            _merge(os.path.join(source, name), os.path.join(target, name))
