"""Keeps out of the way of a script that deletes its own run, as sweeps do after each trial.

`shutil.rmtree` raises if an entry comes or goes in a folder that it has listed.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

from watcher.files.content import names_in, status_of
from watcher.files.kept import intact_manifest, opened
from watcher.model.checkpoint_names import step_in
from watcher.model.snapshot import KEPT_FOLDER

_PAUSE_SECONDS = 0.5  # between two files of one deletion, at most
_LONGEST_WAIT, _LOOK_EVERY = 30.0, 0.05
_MOST_FOLDERS = 500


def wait_while_run_is_deleted(run: str) -> None:
    """Wait while the run is losing files. Call it before the folder of copies comes or goes."""
    _wait(run, lambda: _has_just_lost_a_file(run) or _is_losing_a_copy(run))


def wait_while_copies_are_deleted(run: str) -> None:
    """Wait while someone else deletes a copy. Call it before one comes or goes."""
    _wait(run, lambda: _is_losing_a_copy(run))


def _wait(run: str, is_deleting: Callable[[], bool]) -> None:
    deadline, names = time.monotonic() + _LONGEST_WAIT, set(names_in(run))
    # Rotation deletes too, but a run that rotates also gains checkpoints.
    while is_deleting() and names.issuperset(names_in(run)) and time.monotonic() < deadline:
        time.sleep(_LOOK_EVERY)


def _has_just_lost_a_file(run: str) -> bool:
    """Return whether the run's latest change is a folder's alone. A write would show in a file."""
    folders = [run, *islice(_folders_in(run), _MOST_FOLDERS)]
    # Inner ones first, so that one that has gone by now shows in the time of the one above.
    changed_at, folder = max((_time(each), each) for each in reversed(folders))
    if not _is_recent(changed_at):
        return False
    with suppress(OSError), os.scandir(folder) as entries:
        return all(_time(each.path) < changed_at for each in entries if not each.is_dir())
    return True


def _is_losing_a_copy(run: str) -> bool:
    folder = os.path.join(run, KEPT_FOLDER)
    with suppress(OSError), opened(folder) as kept:
        return any(
            any(_is_recent(_time(each)) for each, _, _ in os.walk(os.path.join(folder, name)))
            and intact_manifest(kept, name) is None
            for name in os.listdir(kept)
            if step_in(name) is not None
        )
    return False


def _folders_in(run: str) -> Iterator[str]:
    for folder, inner, _ in os.walk(run):
        inner[:] = [name for name in inner if name != KEPT_FOLDER]
        yield folder


def _is_recent(nanoseconds: int) -> bool:
    return abs(time.time() - nanoseconds / 1e9) < _PAUSE_SECONDS


def _time(path: str) -> int:
    return status.st_mtime_ns if (status := status_of(path)) else 0
