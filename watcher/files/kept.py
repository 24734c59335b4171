"""The layout of kept checkpoints, shared by the code that makes them and the code that finds them.

Everything works from open folders, so that a symlink in a run never leads anywhere else.
"""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from watcher.files.content import names_in
from watcher.model.checkpoint_names import checkpoint_name, step_in
from watcher.model.snapshot import KEPT_FOLDER, STATE_FILE, Checkpoint

MANIFEST = "_watcher-manifest.json"
_MANIFEST_BYTES = 16 * 1024**2

FileStamps = dict[str, tuple[int, int]]  # by relative path: size, and modification time in ns


class Manifest(msgspec.Struct, frozen=True):
    """Lists what was linked. A link shares its content, so a resume can change it afterwards."""

    step: int
    written_at: float
    files: FileStamps
    # Relative symlinks that lead out of the checkpoint, with the targets that the original has.
    symlinks: dict[str, str] = {}
    original: str | None = None  # of a checkpoint that is one file: its path, from the run's folder

    def describes(self, files: FileStamps) -> bool:
        return all(
            path in files if path in self.symlinks else files.get(path) == stamp
            for path, stamp in self.files.items()
        )


def kept_checkpoints(run: str) -> list[Checkpoint]:
    """List a run's kept copies that are complete and unchanged, by step. Never raises."""
    folder = os.path.join(run, KEPT_FOLDER)
    try:
        with opened(folder) as kept:
            manifests = {name: intact_manifest(kept, name) for name in os.listdir(kept)}
    except (OSError, ValueError):
        return []
    found = [
        Checkpoint(os.path.join(folder, name, *file), manifest.step, manifest.written_at, kept=True)
        for name, manifest in manifests.items()
        if manifest
        for file in [[os.path.basename(manifest.original)] if manifest.original else []]
    ]
    return sorted(found, key=lambda checkpoint: checkpoint.step)


@contextmanager
def opened(path: str, parent: int | None = None) -> Iterator[int]:
    """Open a folder that is not a symlink, and give its descriptor."""
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        yield folder
    finally:
        os.close(folder)


def list_files(folder: int, prefix: str = "") -> FileStamps:
    files: FileStamps = {}
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                with opened(entry.name, folder) as inner:
                    files |= list_files(inner, f"{prefix}{entry.name}/")
            elif entry.name != MANIFEST:
                status = entry.stat(follow_symlinks=False)
                files[prefix + entry.name] = (status.st_size, status.st_mtime_ns)
    return files


def read_manifest(copy: int) -> Manifest | None:
    """Return the folder's manifest, or `None` if watcher did not make the folder."""
    try:
        handle = os.open(MANIFEST, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=copy)
        try:
            text = os.read(handle, min(os.fstat(handle).st_size, _MANIFEST_BYTES))
        finally:
            os.close(handle)
        return msgspec.convert(json.loads(text), Manifest)  # json carries undecodable names
    except (OSError, ValueError, RecursionError, msgspec.ValidationError):
        return None


def intact_manifest(kept: int, name: str) -> Manifest | None:
    """Return the manifest of a copy, if the copy is complete and unchanged since it was linked."""
    try:
        with opened(name, kept) as copy:
            manifest = read_manifest(copy)
            if manifest and name == checkpoint_name(manifest.step):
                return manifest if manifest.describes(list_files(copy)) else None
    except (OSError, RecursionError):
        pass
    return None


def bytes_held(kept: int, name: str) -> int:
    """Return the size of a copy's files that have no other link, and so take up space."""
    with suppress(FileNotFoundError), opened(name, kept) as copy:
        found = (os.lstat(path, dir_fd=copy) for path in list_files(copy))
        return sum(s.st_size for s in found if s.st_nlink == 1 and stat.S_ISREG(s.st_mode))
    return 0


def bytes_being_saved(run: str) -> int:
    """Return how much has been written of the run's newest checkpoint, if that is unfinished."""
    newest = max(names_in(run), key=lambda name: step_in(name) or 0, default="")
    with suppress(OSError), opened(os.path.join(run, newest)) as folder:
        if step_in(newest) and STATE_FILE not in (files := list_files(folder)):
            return sum(size for size, _ in files.values())
    return 0
