"""The layout of kept checkpoints, shared by the code that makes them and the code that finds them.

Everything works from open folders, so that a symlink in a run never leads anywhere else.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from watcher.model.checkpoint_names import checkpoint_name

MANIFEST = "_watcher-manifest.json"
_MANIFEST_BYTES = 16 * 1024**2

Listing = dict[str, tuple[int, int]]  # relative path: size, and modification time in nanoseconds


class Manifest(msgspec.Struct, frozen=True):
    """What was linked. A link shares its content, so a resume can change it afterwards."""

    step: int
    written_at: float
    files: Listing

    def describes(self, listing: Listing) -> bool:
        return all(listing.get(path) == stamp for path, stamp in self.files.items())


@contextmanager
def opened(path: str, parent: int | None = None) -> Iterator[int]:
    """The descriptor of a folder that is not a symlink."""
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        yield folder
    finally:
        os.close(folder)


def list_files(folder: int, prefix: str = "") -> Listing:
    listing: Listing = {}
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                with opened(entry.name, folder) as inner:
                    listing |= list_files(inner, f"{prefix}{entry.name}/")
            elif entry.name != MANIFEST:
                status = entry.stat(follow_symlinks=False)
                listing[prefix + entry.name] = (status.st_size, status.st_mtime_ns)
    return listing


def read_manifest(copy: int) -> Manifest | None:
    """`None` means that watcher did not make this folder."""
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
    """The manifest of a copy that is complete and unchanged since it was linked."""
    try:
        with opened(name, kept) as copy:
            manifest = read_manifest(copy)
            if manifest and name == checkpoint_name(manifest.step):
                return manifest if manifest.describes(list_files(copy)) else None
    except (OSError, RecursionError):
        pass
    return None
