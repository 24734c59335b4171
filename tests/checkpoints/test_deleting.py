"""A script deletes its run while watcher is about to link or release a checkpoint."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.support.runs import save
from watcher.checkpoints.keep import keep, release
from watcher.model.action import CheckpointGoneError
from watcher.model.snapshot import KEPT_FOLDER, Checkpoint


def saved(run, step):
    state = save(run, step, at=time.time() - 60)
    return Checkpoint(str(state.parent), step, state.stat().st_mtime)


def delete_while(run, work):
    """Do as `rmtree` does: list the folder, then delete what was listed. `work` begins between."""
    first, *others = sorted(os.listdir(run), reverse=True)
    os.unlink(run / first / "model.safetensors")
    with ThreadPoolExecutor() as pool:
        working = pool.submit(work)
        time.sleep(0.05)
        for name in (first, *others):
            shutil.rmtree(run / name)
        os.rmdir(run)
        with suppress(CheckpointGoneError):
            working.result()


@pytest.mark.parametrize("is_kept", [False, True], ids=["linking", "releasing"])
def test_the_deletion_succeeds(tmp_path, is_kept):
    run = tmp_path / "trial"
    checkpoint, _ = saved(run, 50), saved(run, 75)
    if is_kept:
        keep(str(run), checkpoint)
    delete_while(run, lambda: release(str(run)) if is_kept else keep(str(run), checkpoint))
    assert os.listdir(tmp_path) == []


def test_rotation_only_puts_the_tidying_off(tmp_path):
    older, newer = saved(tmp_path, 50), saved(tmp_path, 75)
    shutil.rmtree(older.path)
    keep(str(tmp_path), newer)
    assert os.listdir(tmp_path / KEPT_FOLDER) == ["checkpoint-75"]
    shutil.rmtree(newer.path)
    release(str(tmp_path))
    assert os.listdir(tmp_path) == []
