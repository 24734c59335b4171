"""Makes one checkpoint the newest in its run, by moving the later ones aside."""

import os
import shutil
import time
from contextlib import suppress

from msgspec import Struct

from watcher.files.kept import MANIFEST
from watcher.model.checkpoint_names import CHECKPOINT
from watcher.model.errors import ActionError
from watcher.model.observation import SET_ASIDE_FOLDER, Checkpoint


class Rollback(Struct, frozen=True, kw_only=True):
    run: str
    step: int
    path: str  # where the checkpoint is afterwards
    restored_from: str | None  # a kept copy
    set_aside: list[str]  # names in the run's folder
    folder: str  # that they go to


def plan(run: str, checkpoint: Checkpoint) -> Rollback:
    """Trainer takes the highest number, so those of abandoned attempts go too."""
    name = os.path.basename(checkpoint.path)
    if not CHECKPOINT.fullmatch(name):
        raise ActionError(
            f"only Trainer's checkpoints can be rolled back; resume from {checkpoint.path}"
        )
    try:
        numbers = {m[0]: int(m["step"]) for m in map(CHECKPOINT.fullmatch, os.listdir(run)) if m}
    except OSError as error:
        raise ActionError(f"cannot list {run}: {error.strerror}") from error
    later = [each for each, number in numbers.items() if number > checkpoint.step]
    later += [name] if checkpoint.kept and name in numbers else []
    folder = os.path.join(run, SET_ASIDE_FOLDER, time.strftime("%Y%m%d-%H%M%S"))
    while os.path.lexists(folder):
        folder += "+"
    return Rollback(
        run=run,
        step=checkpoint.step,
        path=os.path.join(run, name),
        restored_from=checkpoint.path if checkpoint.kept else None,
        set_aside=sorted(later, key=numbers.__getitem__),
        folder=folder,
    )


def carry_out(rollback: Rollback) -> None:
    """All or nothing. Raises ActionError."""
    run, folder, moved = rollback.run, rollback.folder, []
    staged = os.path.join(folder, ".restoring")
    try:
        if rollback.set_aside or rollback.restored_from:
            os.makedirs(folder)
        if rollback.restored_from:
            ignore = shutil.ignore_patterns(MANIFEST)
            shutil.copytree(rollback.restored_from, staged, True, ignore, _link_or_copy)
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


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
