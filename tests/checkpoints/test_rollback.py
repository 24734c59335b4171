import shutil
import subprocess
import time

import pytest

from tests.support.daemon import watcher
from tests.support.runs import save
from watcher.checkpoints.keep import keep
from watcher.judging import judge_folder


@pytest.fixture
def run(tmp_path):
    run = tmp_path / "it's a $run"
    for step in (100, 150, 200, 1000):
        save(run, step, nan_at=175, at=1e9 + step)
    return run


def names(run):
    return sorted(path.name for path in run.glob("checkpoint-*"))


def files(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_later_checkpoints_are_set_aside_and_the_undo_works(run):
    before = files(run)
    done = watcher("rollback", run)
    assert (done.returncode, done.stdout) == (0, f"{run}/checkpoint-150\n")
    assert names(run) == ["checkpoint-100", "checkpoint-150"]
    assert watcher("check", run.parent).returncode == 0
    assert "already the newest" in watcher("rollback", run).stderr
    subprocess.run(done.stderr.rpartition("before you resume: ")[2], shell=True, check=True)
    assert files(run) == before


def test_a_dry_run_changes_nothing(run):
    before = files(run)
    done = watcher("rollback", run, "--dry-run")
    assert done.stdout == f"{run}/checkpoint-150\n"
    assert "Would move checkpoint-200, checkpoint-1000" in done.stderr
    assert files(run) == before


@pytest.mark.parametrize("target", ["", "checkpoint-150", "_watcher-kept/checkpoint-150"])
def test_a_kept_copy_is_brought_back(run, target):
    keep(str(run), judge_folder(str(run)).last_good())
    shutil.rmtree(run / "checkpoint-150")
    assert watcher("rollback", run / target).stdout == f"{run}/checkpoint-150\n"
    assert {path.name for path in (run / "checkpoint-150").iterdir()} == {
        "model.safetensors",
        "trainer_state.json",
    }
    assert (run / "_watcher-kept/checkpoint-150").exists()


@pytest.mark.parametrize(("step", "why"), [(200, "after the trouble began"), (7, "not on disk")])
def test_a_checkpoint_that_is_no_good_is_refused(run, step, why):
    done = watcher("rollback", run / f"checkpoint-{step}")
    assert (done.returncode, why in done.stderr, len(names(run))) == (1, True, 4)


def test_a_run_that_is_still_saving_is_refused_unless_forced(tmp_path):
    for step in (100, 150, 200):
        save(tmp_path, step, nan_at=175, at=time.time() - (200 - step) * 60)
    done = watcher("rollback", tmp_path)
    assert (done.returncode, "still training" in done.stderr, len(names(tmp_path))) == (1, True, 3)
    assert watcher("rollback", tmp_path, "--force").returncode == 0
