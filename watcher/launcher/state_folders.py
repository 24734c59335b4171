"""Makes the state folder of one `watcher run`, wherever there is room, and removes old ones."""

import errno
import glob
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from watcher.launcher.job_link import JobLink
from watcher.store import lock
from watcher.store.errors import StateError

_ROOM_NEEDED = 8 * 1024**2
_KEPT_FOR = 7 * 86400.0


def open_state(base: str) -> tuple[str, JobLink]:
    """Return a new state folder, with the job's link in it. Raises OSError.

    It lies under `base`, where `watcher status` looks, unless that is full or cannot be used.
    """
    for place in chain([base], temporary_folders()):
        with suppress(OSError, StateError):
            os.makedirs(place, mode=0o700, exist_ok=True)
            if shutil.disk_usage(place).free >= _ROOM_NEEDED:
                return _fill(
                    tempfile.mkdtemp(prefix=time.strftime("run-%Y%m%d-%H%M%S-"), dir=place)
                )
    raise OSError(errno.ENOSPC, f"neither {base} nor a temporary folder can be written")


def _fill(folder: str) -> tuple[str, JobLink]:
    """Write the folder's first files, or remove it again: a quota shows only on writing."""
    try:
        os.close(lock.acquire(folder))
        return folder, JobLink(os.path.join(folder, "job"))
    except (OSError, StateError):
        shutil.rmtree(folder, ignore_errors=True)
        raise


def temporary_folders() -> Iterator[str]:
    """Make and yield private temporary folders, each on what may be another disk."""
    for place in (None, "/dev/shm"):
        with suppress(OSError):
            yield tempfile.mkdtemp(prefix="watcher-", dir=place)


def remove_old_state(base: str) -> None:
    pattern = f"run-{'[0-9]' * 8}-{'[0-9]' * 6}-*"
    for folder in glob.glob(os.path.join(glob.escape(base), pattern)):
        with suppress(OSError, ValueError), os.scandir(folder) as entries:
            written = {each.name: each.stat().st_mtime for each in entries}
            is_old = time.time() - max(written.values()) > _KEPT_FOR
            is_ours = os.path.isdir(os.path.join(folder, "job", "_watcher_job"))
            if is_old and is_ours and not lock.is_held(folder):
                shutil.rmtree(folder)
