"""Keeps healthy checkpoints safe from rotation, by hard links."""

import errno
import json
import os
import secrets
import time
from collections.abc import Collection
from contextlib import suppress

import msgspec

from watcher.checkpoints.ownership import make_shared_folder
from watcher.files.kept import (
    MANIFEST,
    FileStamps,
    Manifest,
    intact_manifest,
    list_files,
    opened,
    read_manifest,
)
from watcher.model.checkpoint_names import checkpoint_name
from watcher.model.errors import ActionError, CheckpointGoneError
from watcher.model.observation import KEPT_FOLDER, STATE_FILE, Checkpoint
from watcher.model.text import printable

KEPT_PER_RUN = 2  # trouble can begin before the newest checkpoint and be noticed after it
_STAGING = ".staging-"
_ABANDONED_SECONDS = 600  # a younger staging folder may belong to a second watcher
_LATE_FILE_SECONDS = 0.3  # other ranks and callbacks can add files just after the state file
_ATTEMPTS = 5
_NO_LINKS = "this filesystem has no hard links"
_REASONS = {
    errno.EPERM: "hard links are not permitted: the filesystem has none, or "
    "fs.protected_hardlinks requires watcher to run as the owner of the files",
    errno.EOPNOTSUPP: _NO_LINKS,
    errno.ENOSYS: _NO_LINKS,
    errno.EXDEV: "hard links cannot reach it from the run folder",
    errno.EROFS: "the run folder is read-only for watcher; under systemd, add it to ReadWritePaths",
    errno.EACCES: "watcher's user may not read the checkpoint or write to the run folder",
    errno.ENOTDIR: f"it or {KEPT_FOLDER} is a symlink or a file, not a folder",
    errno.ENOTEMPTY: f"files that watcher did not make are in its place under {KEPT_FOLDER}",
}


def keep(run: str, checkpoint: Checkpoint, protect: Collection[str] = ()) -> str:
    """Links the checkpoint and returns the copy's path. Older copies go, unless in `protect`.

    `protect` may name a copy by its own path or by the path of its original.
    """
    name = checkpoint_name(checkpoint.step)
    folder = os.path.join(run, KEPT_FOLDER)
    label = printable(os.path.basename(checkpoint.path))
    try:
        make_shared_folder(folder, os.stat(run))
        with opened(folder) as kept:
            if not checkpoint.kept:
                with suppress(FileNotFoundError):  # an earlier copy outlives its original
                    _mirror(checkpoint, kept)
            manifest = intact_manifest(kept, name)
            if manifest is None or not _same_time(manifest.written_at, checkpoint.written_at):
                raise FileNotFoundError
            _prune(kept, name, {os.path.basename(os.path.normpath(path)) for path in protect})
    except FileNotFoundError:
        raise CheckpointGoneError(f"{label} was deleted or rewritten before it was kept") from None
    except OSError as error:
        raise ActionError(f"cannot keep {label}: {_reason(error)}") from error
    finally:
        with suppress(OSError):
            os.rmdir(folder)  # only if empty
    return os.path.join(folder, name)


def release(run: str) -> None:
    """Removes every link that `keep` made in this run."""
    folder = os.path.join(run, KEPT_FOLDER)
    try:
        with opened(folder) as kept:
            for name in os.listdir(kept):
                _discard(kept, name)
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise ActionError(f"cannot release kept checkpoints: {_reason(error)}") from error
    with suppress(OSError):
        os.rmdir(folder)


def _mirror(checkpoint: Checkpoint, kept: int) -> None:
    """Links at once, since rotation may be near, and again if the original was still growing."""
    name = checkpoint_name(checkpoint.step)
    with opened(checkpoint.path) as source:
        for _ in range(_ATTEMPTS):
            files = list_files(source)
            if not _is_as_judged(checkpoint, source, files):
                return
            manifest = intact_manifest(kept, name)
            if manifest and files.items() <= manifest.files.items():
                return
            _publish(source, kept, Manifest(checkpoint.step, checkpoint.written_at, files))
            age = time.time() - max(written for _, written in files.values()) / 1e9
            time.sleep(min(_LATE_FILE_SECONDS, max(0.0, _LATE_FILE_SECONDS - age)))


def _is_as_judged(checkpoint: Checkpoint, source: int, files: FileStamps) -> bool:
    if STATE_FILE not in files or not _same_time(files[STATE_FILE][1] / 1e9, checkpoint.written_at):
        return False
    # Deleting large files is slow. A folder that just changed, though no entry did, is losing them.
    changed = os.fstat(source).st_mtime
    newest = max(os.lstat(name, dir_fd=source).st_ctime for name in os.listdir(source) or ["."])
    return changed - newest < 1 or time.time() - changed > 60


def _same_time(one: float, other: float) -> bool:
    return abs(one - other) < 1e-3


def _publish(source: int, kept: int, manifest: Manifest) -> None:
    name = checkpoint_name(manifest.step)
    staging = _STAGING + secrets.token_hex(6)
    try:
        make_shared_folder(staging, os.fstat(source), kept)
        with opened(staging, kept) as copy:
            _write_manifest(copy, manifest)  # first, so that a crash leaves links known to be ours
            _link(source, copy, manifest.files)
        if name in os.listdir(kept) and intact_manifest(kept, name) != manifest:
            _discard(kept, name)
        os.rename(staging, name, src_dir_fd=kept, dst_dir_fd=kept)
    except OSError:
        _discard(kept, staging)
        with suppress(OSError):
            os.rmdir(staging, dir_fd=kept)
        if intact_manifest(kept, name) != manifest:  # else a second watcher was quicker
            raise


def _write_manifest(copy: int, manifest: Manifest) -> None:
    handle = os.open(MANIFEST, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=copy)
    try:
        with open(handle, "w", encoding="ascii") as file:
            json.dump(msgspec.structs.asdict(manifest), file)
            with suppress(OSError):
                os.fchmod(handle, 0o644)
    except OSError:
        os.unlink(MANIFEST, dir_fd=copy)
        raise


def _link(source: int, copy: int, paths: Collection[str]) -> None:
    for name, inner_paths in _by_first_part(paths).items():
        if not inner_paths:
            os.link(name, name, src_dir_fd=source, dst_dir_fd=copy, follow_symlinks=False)
            continue
        with opened(name, source) as inner_source:
            make_shared_folder(name, os.fstat(inner_source), copy)
            with opened(name, copy) as inner_copy:
                _link(inner_source, inner_copy, inner_paths)


def _unlink(copy: int, paths: Collection[str]) -> None:
    present = set(os.listdir(copy))  # never holds `..`, whatever a manifest says
    for name, inner_paths in _by_first_part(paths).items():
        if name in present:
            with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
                if inner_paths:
                    with opened(name, copy) as inner:
                        _unlink(inner, inner_paths)
                    with suppress(OSError):
                        os.rmdir(name, dir_fd=copy)
                else:
                    os.unlink(name, dir_fd=copy)


def _by_first_part(paths: Collection[str]) -> dict[str, list[str]]:
    parts: dict[str, list[str]] = {}
    for path in paths:
        first, _, rest = path.partition("/")
        parts.setdefault(first, []).extend([rest] if rest else [])
    return parts


def _discard(kept: int, name: str) -> None:
    """Removes what the manifest lists. Anything else in the folder stays."""
    with suppress(FileNotFoundError, NotADirectoryError), opened(name, kept) as copy:
        if manifest := read_manifest(copy):
            _unlink(copy, manifest.files)
            os.unlink(MANIFEST, dir_fd=copy)
            with suppress(OSError):
                os.rmdir(name, dir_fd=kept)


def _prune(kept: int, newest: str, protected: set[str]) -> None:
    manifests = {name: intact_manifest(kept, name) for name in os.listdir(kept) if name != newest}
    # By time, not step: after a rollback the higher steps are the older ones.
    ages = {name: manifest.written_at for name, manifest in manifests.items() if manifest}
    spared = protected.union(sorted(ages, key=ages.__getitem__, reverse=True)[: KEPT_PER_RUN - 1])
    for name in manifests.keys() - spared:
        with suppress(FileNotFoundError):
            age = time.time() - os.lstat(name, dir_fd=kept).st_mtime
            if not name.startswith(_STAGING) or age > _ABANDONED_SECONDS:
                _discard(kept, name)


def _reason(error: OSError) -> str:
    return _REASONS.get(error.errno or 0) or error.strerror or str(error)
