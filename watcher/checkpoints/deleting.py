"""Keeps out of the way of a script that deletes its own run, as sweeps do after each trial.

`shutil.rmtree` raises if an entry comes or goes in a folder that it has listed.
"""

import os
import time
from contextlib import suppress

from watcher.files.content import names_in, status_of
from watcher.model.checkpoint_names import step_in
from watcher.model.snapshot import KEPT_FOLDER

_PAUSE_SECONDS = 0.5  # between two files of one deletion, at most
_LONGEST_WAIT, _LOOK_EVERY = 30.0, 0.05


def wait_while_deleting(run: str) -> None:
    """Wait while the run is losing files. Call it before an entry of its folder comes or goes."""
    deadline = time.monotonic() + _LONGEST_WAIT
    while _has_just_lost_a_file(run) and time.monotonic() < deadline:
        time.sleep(_LOOK_EVERY)


def _has_just_lost_a_file(run: str) -> bool:
    """Return whether the run's latest change is a folder's alone. A write would show in a file."""
    folders = [run]
    for name in names_in(run):
        if step_in(name) is not None:
            folders += [folder for folder, _, _ in os.walk(os.path.join(run, name))]
        elif name != KEPT_FOLDER and os.path.isdir(path := os.path.join(run, name)):
            folders.append(path)
    # Inner ones first, so that one that has gone by now shows in the time of the one above.
    changed_at, folder = max((_time(each), each) for each in reversed(folders))
    if abs(time.time() - changed_at / 1e9) > _PAUSE_SECONDS:
        return False
    with suppress(OSError), os.scandir(folder) as entries:
        return all(_time(each.path) < changed_at for each in entries if not each.is_dir())
    return True


def _time(path: str) -> int:
    return status.st_mtime_ns if (status := status_of(path)) else 0
