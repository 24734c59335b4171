"""Real files from the shared folder, which is not part of the repository."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.run_folders import read, steps
from watcher.cli.main import main
from watcher.model.rows import GIB
from watcher.model.snapshot import Ending

SHARED = Path(__file__).resolve().parents[3] / "shared"
pytestmark = pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared")


@pytest.mark.parametrize(
    ("name", "rows", "step", "seconds", "memory"),
    [
        ("llamafactory-1", 1742, 8712, 371904, None),
        ("llamafactory-2", 432, 2160, 2961, None),
        ("llamafactory-3", 351, 1738, 10224, None),
        ("llamafactory-4", 866, 8660, 20386, None),
        ("llamafactory-5", 642, 3214, 5077, None),
        ("llamafactory-6", 400, 2000, 2886, None),
        ("msswift-1", 102, 990, None, None),
        ("msswift-2", 50, 438, 2773, 16.56),
        ("msswift-3", 151, 740, 7728, 67.16),
        ("msswift-4", 2344, 11710, 11710 / 0.227475, None),
    ],
)
def test_sidecars(name, rows, step, seconds, memory):
    seen = read(SHARED / "sidecars" / name)
    assert (len(seen.live_rows), seen.step, seen.problem, seen.notes) == (rows, step, None, [])
    assert seen.ending is (None if name == "msswift-4" else Ending.FINISHED)
    last = [row for row in seen.live_rows if row.loss is not None][-1]
    assert last.seconds == seconds
    assert [reading.used for reading in last.memory] == ([memory * GIB] if memory else [])


@pytest.mark.parametrize(
    ("name", "step", "ending"),
    [
        ("nan", 300, Ending.FINISHED),
        ("resume-midway", 200, None),
        ("resume", 300, Ending.FINISHED),
        ("early-stop", 200, Ending.STOPPED_EARLY),
        ("preempted", 27, Ending.INTERRUPTED),
        ("finished-save-state", 290, Ending.FINISHED),
    ],
)
def test_recorded_runs_with_their_times(tmp_path, name, step, ending):
    shutil.copytree(SHARED / "recorded" / name, tmp_path / name)
    for line in (SHARED / "recorded/mtimes.tsv").read_text().splitlines():
        path, _, time = line.partition("\t")
        if path.startswith(f"{name}/"):
            os.utime(tmp_path / path, (float(time), float(time)))
    seen = read(tmp_path / name)
    assert (seen.step, steps(seen.checkpoints)[-1], seen.ending) == (step, step, ending)


def test_other_trainers_logs_give_the_last_loss_that_tensorboard_does(capsys):
    lines = (SHARED / "formats/expected.jsonl").read_text().splitlines()
    for item in map(json.loads, lines):
        assert main(["rows", str(SHARED / "formats" / item["id"])]) == 0
        rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
        curve = [(row["step"], row["loss"]) for row in rows if "loss" in row]
        assert curve[-1] == (item["last_step"], item["last_loss"]), item["id"]
        assert len(curve) == item["distinct_steps"], item["id"]


def test_trackers_agree_with_their_own_readers():
    for line in (SHARED / "trackers/expected.jsonl").read_text().splitlines():
        run = json.loads(line)
        if run["points"]:
            path = SHARED / "trackers" / run["path"]
            if "run_id" in run:
                path = next(path.glob(f"*/{run['run_id']}"), path / run["run_id"])
            rows = [row for row in read(path).live_rows if row.loss is not None]
            assert (len(rows), rows[-1].step) == (run["points"], run["last_step"]), path
            assert repr(float(rows[-1].loss)) == repr(float(run["last_value"])), path
