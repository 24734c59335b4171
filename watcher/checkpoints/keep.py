"""Keeps healthy checkpoints safe from rotation, by hard links."""

import errno
import json
import math
import os
import secrets
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import msgspec

from watcher.checkpoints.deleting import wait_while_copies_are_deleted, wait_while_run_is_deleted
from watcher.checkpoints.permissions import make_shared_folder
from watcher.files.kept import (
    MANIFEST,
    FileStamps,
    Manifest,
    bytes_being_saved,
    bytes_held,
    intact_manifest,
    list_files,
    opened,
    read_manifest,
)
from watcher.model.action import ActionError, CheckpointGoneError, Keep, NoRoomError
from watcher.model.checkpoint_names import checkpoint_name
from watcher.model.snapshot import KEPT_FOLDER, STATE_FILE, Checkpoint

_STAGING = ".staging-"
_ABANDONED_SECONDS = 600  # a younger staging folder may belong to a second watcher
_LATE_FILE_SECONDS = 0.3  # other ranks and callbacks can add files just after the state file
_ATTEMPTS = 5
_HEADROOM = 1.1  # checkpoints and logs grow a little
_ROTATION_SECONDS = 0.5  # just after a save, the checkpoint that it replaces is still on disk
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


def hold(action: Keep) -> None:
    """Make a run's copies those that the action names. Raises ActionError, with the reason."""
    run = action.run
    release(run, but={each.step for each in action.checkpoints}, until=action.judged_until)
    for checkpoint in action.checkpoints:
        with suppress(CheckpointGoneError):  # rotated away, so a newer one is on its way
            keep(run, checkpoint)
    if action.saves_again:
        _make_room(run, [each.step for each in action.checkpoints if each.path in action.protect])


def let_go(action: Keep) -> None:
    """Remove the links that were only a precaution, since nobody will be left to remove them."""
    precautions = {each.step for each in action.checkpoints if each.path not in action.protect}
    with _kept_folder(action.run) as kept:
        for name in map(checkpoint_name, precautions):
            if not bytes_held(kept, name):  # else a save that nobody has judged replaced it
                _discard(kept, name)


def keep(run: str, checkpoint: Checkpoint) -> str:
    """Link a checkpoint, and return the copy's folder. Raises ActionError."""
    name = checkpoint_name(checkpoint.step)
    folder = os.path.join(run, KEPT_FOLDER)
    try:
        if not os.path.lexists(folder):
            wait_while_run_is_deleted(run)
        make_shared_folder(folder, os.stat(run))
        with _kept_folder(run) as kept:
            if not checkpoint.kept:
                with suppress(FileNotFoundError):  # an earlier copy outlives its original
                    _mirror(run, checkpoint, kept)
            manifest = intact_manifest(kept, name)
            if manifest is None or not _same_time(manifest.written_at, checkpoint.written_at):
                raise FileNotFoundError
    except FileNotFoundError:
        raise CheckpointGoneError("it was deleted or rewritten before it was kept") from None
    except OSError as error:
        raise ActionError(_reason(error)) from error
    return os.path.join(folder, name)


def release(run: str, *, but: Collection[int] = (), until: float = math.inf) -> None:
    """Remove the run's copies, `but` for these steps. Raises ActionError.

    Copies of saves after `until` stay: a second watcher has judged those, and this one has not.
    """
    spared = set(map(checkpoint_name, but))
    try:
        with _kept_folder(run, stays=bool(spared)) as kept:
            for name in set(os.listdir(kept)) - spared:
                with suppress(FileNotFoundError):
                    if _is_outdated(kept, name, until):
                        _discard(kept, name)
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise ActionError(_reason(error)) from error


@contextmanager
def _kept_folder(run: str, *, stays: bool = False) -> Iterator[int]:
    """Open the run's folder of copies. Unless it `stays`, remove it afterwards if it is empty."""
    folder = os.path.join(run, KEPT_FOLDER)
    wait_while_copies_are_deleted(run)
    try:
        with opened(folder) as kept:
            yield kept
    finally:
        with suppress(OSError):
            if not (stays or os.listdir(folder)):
                wait_while_run_is_deleted(run)
                os.rmdir(folder)


def _is_outdated(kept: int, name: str, until: float) -> bool:
    if name.startswith(_STAGING):
        return time.time() - os.lstat(name, dir_fd=kept).st_mtime > _ABANDONED_SECONDS
    manifest = intact_manifest(kept, name)
    return manifest is None or manifest.written_at <= until


def _make_room(run: str, steps: list[int]) -> None:
    """Give up copies, oldest first, until the next save fits. Raises NoRoomError if any went."""
    given_up = []
    with suppress(OSError), _kept_folder(run) as kept:
        for step in sorted(steps):
            size = bytes_held(kept, checkpoint_name(step))
            if size and _room(run) < _HEADROOM * size:
                time.sleep(_ROTATION_SECONDS)
                if _room(run) < _HEADROOM * size:
                    _discard(kept, checkpoint_name(step))
                    given_up.append(step)
    if given_up:
        raise NoRoomError(
            f"keep_last_good gave up its copy of the last good checkpoint, of step {given_up[-1]},"
            " since the disk had no room for both it and the next save."
        )


def _room(run: str) -> float:
    """Return the bytes that a save can use, with those that one in progress already has."""
    disk = os.statvfs(run)
    return disk.f_bavail * disk.f_frsize + bytes_being_saved(run) if disk.f_blocks else math.inf


def _mirror(run: str, checkpoint: Checkpoint, kept: int) -> None:
    """Link at once, since rotation may be near, and again if the original was still growing."""
    name = checkpoint_name(checkpoint.step)
    if os.path.isfile(checkpoint.path):
        _mirror_file(run, checkpoint, kept)
        return
    with opened(checkpoint.path) as source:
        for _ in range(_ATTEMPTS):
            files = list_files(source)
            if not _is_as_judged(checkpoint, source, files):
                return
            manifest = intact_manifest(kept, name)
            if manifest and files.items() <= manifest.files.items():
                return
            symlinks = _leading_out(source, files)
            _publish(
                source, kept, Manifest(checkpoint.step, checkpoint.written_at, files, symlinks)
            )
            age = time.time() - max(written for _, written in files.values()) / 1e9
            time.sleep(min(_LATE_FILE_SECONDS, max(0.0, _LATE_FILE_SECONDS - age)))


def _mirror_file(run: str, checkpoint: Checkpoint, kept: int) -> None:
    folder, name = os.path.split(checkpoint.path)
    with opened(os.path.realpath(folder)) as source:
        status = os.lstat(name, dir_fd=source)
        files = {name: (status.st_size, status.st_mtime_ns)}
        original = os.path.relpath(checkpoint.path, run)
        manifest = Manifest(checkpoint.step, checkpoint.written_at, files, original=original)
        is_linked = intact_manifest(kept, checkpoint_name(checkpoint.step)) == manifest
        if _same_time(status.st_mtime, checkpoint.written_at) and not is_linked:
            _publish(source, kept, manifest)


def _is_as_judged(checkpoint: Checkpoint, source: int, files: FileStamps) -> bool:
    if STATE_FILE not in files or not _same_time(files[STATE_FILE][1] / 1e9, checkpoint.written_at):
        return False
    # Deleting large files is slow. A folder that just changed, though no entry did, is losing them.
    changed = os.fstat(source).st_mtime
    newest = max(os.lstat(name, dir_fd=source).st_ctime for name in os.listdir(source) or ["."])
    return changed - newest < 1 or time.time() - changed > 60


def _same_time(one: float, other: float) -> bool:
    return abs(one - other) < 1e-3


def _leading_out(source: int, paths: Collection[str]) -> dict[str, str]:
    """Find the relative symlinks that lead out of a checkpoint, with their targets."""
    found = {}
    for path in paths:
        with suppress(OSError):  # it is no symlink
            target = os.readlink(path, dir_fd=source)
            if _resolved(path, target).partition("/")[0] == "..":
                found[path] = target
    return found


def _resolved(path: str, target: str) -> str:
    return os.path.normpath(os.path.join(os.path.dirname(path), target))


def _publish(source: int, kept: int, manifest: Manifest) -> None:
    """Build a copy under another name, and then put it in its place."""
    name = checkpoint_name(manifest.step)
    staging = _STAGING + secrets.token_hex(6)
    try:
        make_shared_folder(staging, os.fstat(source), kept)
        with opened(staging, kept) as copy:
            _write_manifest(copy, manifest)  # first, so that a crash leaves links known to be ours
            _link(source, copy, manifest.files)
            for path, target in manifest.symlinks.items():  # the copy lies one folder deeper
                os.unlink(path, dir_fd=copy)
                up = "../" * (path.count("/") + 1)
                os.symlink(up + _resolved(path, target), path, dir_fd=copy)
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
    """Remove what the manifest lists. Anything else in the folder stays."""
    with suppress(FileNotFoundError, NotADirectoryError), opened(name, kept) as copy:
        if manifest := read_manifest(copy):
            _unlink(copy, manifest.files)
            os.unlink(MANIFEST, dir_fd=copy)
            with suppress(OSError):
                os.rmdir(name, dir_fd=kept)


def _reason(error: OSError) -> str:
    return _REASONS.get(error.errno or 0) or error.strerror or str(error)
