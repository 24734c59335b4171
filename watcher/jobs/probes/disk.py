"""The free space where runs save, and the size of what they save."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import PurePath

from msgspec import Struct

from watcher.files.kept import bytes_being_saved, bytes_held, list_files, opened
from watcher.model.disk import Disk
from watcher.model.snapshot import KEPT_FOLDER, Checkpoint

_TIGHT = 3  # checkpoints; with more room, what `_borrowed` counts changes no verdict


class _Measured(Struct, gc=False):
    checkpoint: tuple[str, float]
    size: int
    mount: str
    space: tuple[int, int]  # the device and its blocks, which differ under a folder's own quota


class DiskProbe:
    """Each checkpoint is measured once, and each filesystem once a call."""

    def __init__(self) -> None:
        self._runs: dict[str, _Measured] = {}

    def measure(
        self, newest: Mapping[str, Checkpoint], answered: Callable[[], None] = lambda: None
    ) -> dict[str, Disk]:
        """Measure each run's disk, unless its checkpoint is gone or the disk reports no size."""
        earlier, self._runs = self._runs, {}
        free: dict[tuple[int, int], int] = {}
        disks = {}
        for run, checkpoint in newest.items():
            with suppress(OSError, RecursionError):
                known = earlier.get(run)
                if not known or known.checkpoint != (checkpoint.path, checkpoint.written_at):
                    known = _measure(run, checkpoint)
                self._runs[run] = known
                if known.space not in free:
                    space = os.statvfs(run)
                    free[known.space] = space.f_bavail * space.f_frsize
                if known.space[1]:
                    is_tight = free[known.space] < _TIGHT * known.size
                    borrowed = _borrowed(run) if is_tight else 0
                    disks[run] = Disk(known.mount, free[known.space] + borrowed, known.size)
            answered()
        return disks


def _borrowed(run: str) -> int:
    """Return the bytes that the next save can also use: its own so far, and kept copies'."""
    held = 0
    with suppress(OSError), opened(os.path.join(run, KEPT_FOLDER)) as kept:
        held = sum(bytes_held(kept, name) for name in os.listdir(kept))
    return held + bytes_being_saved(run)


def _measure(run: str, checkpoint: Checkpoint) -> _Measured:
    device, key = os.stat(run).st_dev, (checkpoint.path, checkpoint.written_at)
    space = device, os.statvfs(run).f_blocks
    return _Measured(key, _size(checkpoint.path), _mount(run, device), space)


def _size(checkpoint: str) -> int:
    try:
        folder = os.open(checkpoint, os.O_RDONLY | os.O_DIRECTORY)
    except NotADirectoryError:
        return os.stat(checkpoint).st_size
    try:
        return sum(size for size, _ in list_files(folder).values())
    finally:
        os.close(folder)


_mounts: dict[int, str] = {}  # by device, so that bind mounts of one filesystem share a name


def _mount(run: str, device: int) -> str:
    if device not in _mounts:
        path = PurePath(os.path.realpath(run))
        _mounts[device] = str(next(filter(os.path.ismount, (path, *path.parents)), "/"))
    return _mounts[device]
