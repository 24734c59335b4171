"""Makes one checkpoint the newest in its run, by moving the later ones aside."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from watcher.files.content import status_of
from watcher.files.kept import MANIFEST, opened, read_manifest
from watcher.frameworks.base import Framework
from watcher.frameworks.catalog import TRAINER
from watcher.model.errors import ActionError
from watcher.model.snapshot import SET_ASIDE_FOLDER, Checkpoint


class Rollback(Struct, frozen=True, kw_only=True):
    run: str
    step: int
    path: str  # where the checkpoint is afterwards; the run's folder for a rollback to the start
    restored_from: str | None  # a kept copy
    set_aside: list[str]  # paths within the run's folder
    folder: str  # that they go to


def plan(
    run: str,
    checkpoint: Checkpoint | None,
    framework: Framework = TRAINER,
    *,
    results_since: float | None = None,
) -> Rollback:
    """Plan a rollback to a checkpoint, or to the start for `None`. Raises ActionError.

    Final weights and results that were written after `results_since` are set aside too.
    """
    if not framework.resumes or (checkpoint and not framework.can_resume_from(checkpoint.path)):
        instead = f"; resume from {checkpoint.path}" if checkpoint else ""
        raise ActionError(f"watcher cannot roll back this trainer's checkpoints{instead}")
    step = checkpoint.step if checkpoint else 0
    path = os.path.join(run, os.path.basename(checkpoint.path)) if checkpoint else run
    is_needed = checkpoint and checkpoint.kept and not _is_whole(path, checkpoint.path)
    restored_from = checkpoint.path if checkpoint and is_needed else None
    try:
        set_aside = framework.set_aside(run, step)
        if results_since is not None:
            results = {name: status_of(f"{run}/{name}") for name in framework.results(run)}
            set_aside += [name for name, s in results.items() if s and s.st_mtime >= results_since]
    except OSError as error:
        raise ActionError(f"cannot list {run}: {error.strerror}") from error
    if restored_from and os.path.lexists(path):
        set_aside.insert(0, os.path.relpath(path, run))
    folder = os.path.join(run, SET_ASIDE_FOLDER, time.strftime("%Y%m%d-%H%M%S"))
    while os.path.lexists(folder):
        folder += "+"
    return Rollback(
        run=run,
        step=step,
        path=path,
        restored_from=restored_from,
        set_aside=set_aside,
        folder=folder,
    )


def _is_whole(original: str, copy: str) -> bool:
    """Return whether the original still has every file of its kept copy, under the same link."""
    with suppress(OSError):
        files = [each for each in Path(copy).rglob("*") if each.is_file() and each.name != MANIFEST]
        return all(each.samefile(original / each.relative_to(copy)) for each in files)
    return False


def carry_out(rollback: Rollback) -> None:
    """Do all of a rollback, or none of it. Raises ActionError."""
    run, folder, moved = rollback.run, rollback.folder, []
    staged = os.path.join(folder, ".restoring")
    try:
        if rollback.set_aside or rollback.restored_from:
            os.makedirs(folder)
        if rollback.restored_from:
            _restore(rollback.restored_from, staged)
        for name in rollback.set_aside:
            os.rename(f"{run}/{name}", f"{folder}/{name}")
            moved.append(name)
        if rollback.restored_from:
            os.rename(staged, rollback.path)
    except OSError as error:
        for name in moved:
            with suppress(OSError):
                os.rename(f"{folder}/{name}", f"{run}/{name}")
        shutil.rmtree(staged, ignore_errors=True)
        raise ActionError(f"cannot roll back {run}: {error.strerror or error}") from error
    finally:
        for empty in (folder, os.path.dirname(folder)):
            with suppress(OSError):
                os.rmdir(empty)


def _restore(copy: str, target: str) -> None:
    """Make a kept copy into a checkpoint again, with its symlinks as they first were."""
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
