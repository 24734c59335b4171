"""Makes one checkpoint the newest in its run, by moving the later ones aside."""

import os
import shutil
import time
from contextlib import suppress

from msgspec import Struct

from watcher.files.content import names_in, status_of
from watcher.files.kept import MANIFEST, list_files, opened, read_manifest
from watcher.files.run_files import modified_at
from watcher.frameworks.catalog import framework_of
from watcher.model.action import ActionError
from watcher.model.snapshot import SET_ASIDE_FOLDER, Checkpoint, Snapshot


class Rollback(Struct, frozen=True, kw_only=True):
    home: str  # the folder that holds the checkpoints
    step: int
    path: str | None  # where the checkpoint is afterwards; `None` for a rollback to the start
    restored_from: str | None  # a kept copy
    set_aside: list[str]  # names in `home`
    folder: str  # that they go to


def plan(
    run: str, seen: Snapshot, checkpoint: Checkpoint | None, *, results_since: float | None = None
) -> Rollback:
    """Plan a rollback to a checkpoint, or to the start for `None`. Raises ActionError.

    Final weights and results that were written after `results_since` are set aside too.
    """
    framework = framework_of(seen)
    if not framework.resumes or (checkpoint and not framework.can_resume_from(checkpoint.path)):
        instead = f"; resume from {checkpoint.path}" if checkpoint else ""
        raise ActionError(f"watcher cannot roll back this trainer's checkpoints{instead}")
    step = checkpoint.step if checkpoint else 0
    originals = [each for each in seen.checkpoints if not each.kept]
    if checkpoint and checkpoint.kept:  # nothing needs restoring while the original is there
        twins = (each for each in originals if each.step == step and not each.flaw)
        checkpoint = next((c for c in twins if _same_files(c.path, checkpoint.path)), checkpoint)
    restored_from = checkpoint.path if checkpoint and checkpoint.kept else None
    try:
        path = _original_of(run, restored_from) if restored_from else checkpoint and checkpoint.path
        home = os.path.dirname(path or originals[-1].path) if path or originals else run
        set_aside = framework.set_aside(home, step, originals)
        if results_since is not None:
            results = {name: status_of(f"{home}/{name}") for name in framework.results(home)}
            set_aside += [
                name for name, s in results.items() if s and modified_at(s) >= results_since
            ]
    except OSError as error:
        raise ActionError(f"cannot list {error.filename}: {error.strerror}") from error
    if path and restored_from and os.path.lexists(path):
        set_aside = list(dict.fromkeys([os.path.basename(path), *set_aside]))
    folder = os.path.join(home, SET_ASIDE_FOLDER, time.strftime("%Y%m%d-%H%M%S"))
    while os.path.lexists(folder):
        folder += "+"
    return Rollback(
        home=home,
        step=step,
        path=path or None,
        restored_from=restored_from,
        set_aside=set_aside,
        folder=folder,
    )


def carry_out(rollback: Rollback) -> None:
    """Do all of a rollback, or none of it. Raises ActionError."""
    home, folder, moved = rollback.home, rollback.folder, []
    staged = os.path.join(folder, ".restoring")
    try:
        if rollback.set_aside or rollback.restored_from:
            os.makedirs(folder)
        if rollback.restored_from:
            _restore(rollback.restored_from, staged)
        for name in rollback.set_aside:
            os.rename(f"{home}/{name}", f"{folder}/{name}")
            moved.append(name)
        if rollback.restored_from and rollback.path:
            os.rename(staged, rollback.path)
    except OSError as error:
        for name in moved:
            with suppress(OSError):
                os.rename(f"{folder}/{name}", f"{home}/{name}")
        shutil.rmtree(staged, ignore_errors=True)
        raise ActionError(f"cannot roll back {home}: {error.strerror or error}") from error
    finally:
        for empty in (folder, os.path.dirname(folder)):
            with suppress(OSError):
                os.rmdir(empty)
    _move_symlinks(rollback)


def copy_as(rollback: Rollback, name: str) -> None:
    """Give the checkpoint a name that was set aside, so that a script finds it under that name.

    It is a copy, since a script may overwrite that name in place. Raises ActionError.
    """
    target = os.path.join(rollback.home, name)
    if rollback.path and name in rollback.set_aside and not os.path.lexists(target):
        try:
            shutil.copy2(rollback.path, target)
        except OSError as error:
            with suppress(OSError):
                os.unlink(target)
            raise ActionError(f"cannot copy {rollback.path} to {name}: {error.strerror}") from error


def _same_files(original: str, copy: str) -> bool:
    """Return whether the original still has every file of its copy. The job may have gone on."""
    try:
        if os.path.isfile(copy):
            return os.path.samefile(original, copy)
        with opened(copy) as folder:
            return all(
                os.path.samefile(f"{original}/{n}", f"{copy}/{n}") for n in list_files(folder)
            )
    except OSError:
        return False


def _original_of(run: str, copy: str) -> str:
    """Return the path of the checkpoint that a kept copy was made of. Raises OSError."""
    with opened(copy if os.path.isdir(copy) else os.path.dirname(copy)) as folder:
        manifest = read_manifest(folder)
    original = (manifest and manifest.original) or os.path.basename(copy)
    return os.path.normpath(os.path.join(run, original))


def _move_symlinks(rollback: Rollback) -> None:
    """Make a symlink such as `latest` lead to the checkpoint, if its target was set aside."""
    gone = {os.path.join(rollback.home, name) for name in rollback.set_aside}
    for link in (os.path.join(rollback.home, name) for name in names_in(rollback.home)):
        with suppress(OSError):
            if os.path.islink(link) and os.path.realpath(link) in gone:
                os.unlink(link)
                if rollback.path:
                    os.symlink(os.path.basename(rollback.path), link)


def _restore(copy: str, target: str) -> None:
    """Make a kept copy into a checkpoint again, with its symlinks as they first were."""
    if os.path.isfile(copy):
        _link_or_copy(copy, target)
        return
    with opened(copy) as folder:
        manifest = read_manifest(folder)
    shutil.copytree(copy, target, True, shutil.ignore_patterns(MANIFEST), _link_or_copy)
    for inner, folders, files in os.walk(target):
        for path in (os.path.join(inner, name) for name in folders + files):
            if manifest and (first := manifest.symlinks.get(os.path.relpath(path, target))):
                os.unlink(path)
                os.symlink(first, path)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
