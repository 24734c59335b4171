"""A script deletes its run while watcher is about to link or release a checkpoint."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.run_folders import put
from tests.support.runs import save
from tests.support.waiting import wait_for
from watcher.checkpoints import deleting
from watcher.checkpoints.keep import keep, release
from watcher.model.action import CheckpointGoneError
from watcher.model.snapshot import KEPT_FOLDER, Checkpoint


@pytest.fixture
def slow_deletion(monkeypatch):
    """A busy machine may hold a test up between two files."""
    monkeypatch.setattr(deleting, "_PAUSE_SECONDS", 5)


def saved(run, step):
    state = save(run, step, at=time.time() - 60)
    return Checkpoint(str(state.parent), step, state.stat().st_mtime)


def delete_while(run, work, begun_at):
    """Do as `rmtree` does: list, then delete what was listed. `work` begins between."""
    listed = [(folder, files) for folder, _, files in os.walk(run, topdown=False)]
    os.unlink(run / begun_at)
    with ThreadPoolExecutor() as pool:
        working = pool.submit(work)
        time.sleep(0.075)
        for folder, files in listed:
            for path in {Path(folder, name) for name in files} - {run / begun_at}:
                path.unlink()
            os.rmdir(folder)
        with suppress(CheckpointGoneError):
            working.result()


@pytest.mark.parametrize(
    ("is_kept", "begun_at"),
    [
        (False, "checkpoint-75/model.safetensors"),
        (False, "wandb/run-1/files/output.log"),
        (True, f"{KEPT_FOLDER}/checkpoint-50/model.safetensors"),
    ],
)
def test_the_deletion_succeeds(tmp_path, slow_deletion, is_kept, begun_at):
    run = tmp_path / "trial"
    put(run / "wandb/run-1/files/output.log")
    checkpoint, _ = saved(run, 50), saved(run, 75)
    if is_kept:
        keep(str(run), checkpoint)
    delete_while(
        run, lambda: release(str(run)) if is_kept else keep(str(run), checkpoint), begun_at
    )
    assert os.listdir(tmp_path) == []


def test_the_emptied_folder_of_copies_is_left_to_the_deletion(tmp_path, slow_deletion):
    run = tmp_path / "trial"
    keep(str(run), saved(run, 50))
    os.unlink(run / "checkpoint-50/model.safetensors")
    with ThreadPoolExecutor() as pool:
        pool.submit(release, str(run))
        wait_for(lambda: not os.listdir(run / KEPT_FOLDER))
        time.sleep(0.075)
        os.rmdir(run / KEPT_FOLDER)
        shutil.rmtree(run)
    assert os.listdir(tmp_path) == []


def test_rotation_only_puts_the_tidying_off(tmp_path):
    older, newer = saved(tmp_path, 50), saved(tmp_path, 75)
    shutil.rmtree(older.path)
    keep(str(tmp_path), newer)
    assert os.listdir(tmp_path / KEPT_FOLDER) == ["checkpoint-75"]
    shutil.rmtree(newer.path)
    release(str(tmp_path))
    assert os.listdir(tmp_path) == []
