"""The record file of Weights & Biases."""

import math
import random

import pytest

from tests.support.run_folders import Follower, history, put, read, save, steps
from tests.support.trackers import (
    BLOCK,
    TRAINER_CONFIG,
    config,
    console,
    exited,
    framed,
    logged,
    wandb_run,
)
from watcher.model.snapshot import Ending
from watcher.scan.discovery import find_targets

ROWS = [logged(step, {"loss": 1 / step}) for step in range(1, 1501)]


def curve(rows):
    return [(row.step, row.loss) for row in rows if row.loss is not None]


def trainers(rows):
    return [
        logged(n, {"train/global_step": row["step"], "train/loss": row["loss"], "train/epoch": 1})
        for n, row in enumerate(rows)
    ]


def test_however_the_file_is_cut_every_row_comes_once(tmp_path):
    records = [*ROWS[:700], console("x" * 3 * BLOCK), *ROWS[700:]]
    path, data = wandb_run(tmp_path, records[:1]), framed(records)
    follower, truth = Follower(path.parent), [(step, 1 / step) for step in range(1, 1501)]
    cuts = [*random.Random(0).sample(range(100, len(data)), 30), *range(BLOCK, len(data), BLOCK)]
    for cut in [*sorted(cuts), len(data)]:
        put(path, data[:cut], at=cut)
        assert follower.look().notes == []
        assert curve(follower.history) == truth[: len(follower.history)]
    assert curve(follower.history) == truth


@pytest.mark.parametrize("seed", range(5))
def test_damage_costs_the_rest_of_its_block_and_invents_nothing(tmp_path, seed):
    data, dice = bytearray(framed(ROWS)), random.Random(seed)
    at = dice.randrange(100, BLOCK - 100)
    data[at : at + 8] = dice.randbytes(8)
    seen = read(put(tmp_path / "run-a.wandb", bytes(data)))
    assert all(loss == 1 / step for step, loss in curve(seen.live_rows))
    assert (seen.step, seen.notes) == (1500, ["skipped 1 damaged record(s) of run-a.wandb"])


def test_a_huge_record_and_pictures_are_skipped(tmp_path):
    picture = {"img": {"_type": "image", "width": 8}, "map/_type": "image", "map/width": 8}
    records = [ROWS[0], console("x" * 5 * 1024**2), logged(2, {"loss": math.inf} | picture)]
    rows = read(wandb_run(tmp_path, records)).live_rows
    assert [row.values for row in rows] == [{"loss": 1, "step": 1}, {"loss": math.inf, "step": 2}]


def test_another_kind_of_file_is_refused(tmp_path):
    assert "not a record file" in read(put(tmp_path / "a.wandb", "step,loss\n1,2\n")).problem


@pytest.mark.parametrize(
    ("names", "loss"),
    [
        (["ctc_loss", "val_loss", "best_loss", "loss_scale"], "ctc_loss"),
        (["train/cls_loss", "train/box_loss"], "train/box_loss"),
        (["g_loss", "d_loss"], None),
    ],
)
def test_a_loss_of_any_name_counts_unless_it_has_rivals(tmp_path, names, loss):
    values = {name: number for number, name in enumerate(names)}
    assert read(wandb_run(tmp_path, [logged(1, values)])).live_rows[0].loss == values.get(loss)


@pytest.mark.parametrize(
    ("last", "ending", "cause"),
    [
        ([], None, None),
        ([exited(0)], Ending.FINISHED, None),
        ([exited(0), ROWS[5]], Ending.FINISHED, None),
        ([exited(3)], None, "exception"),
        ([exited(255)], None, "cancelled"),
        ([console("torch.OutOfMemoryError: CUDA out of memory.\n"), exited(1)], None, "gpu_memory"),
    ],
)
def test_the_exit_record_says_how_it_ended(tmp_path, last, ending, cause):
    seen = read(wandb_run(tmp_path, [*ROWS[:5], *last]))
    assert (seen.ending, seen.failure and seen.failure.cause) == (ending, cause)


def test_trainers_latest_launch_is_one_run_with_its_checkpoints(tmp_path):
    wandb_run(tmp_path, [config(TRAINER_CONFIG), *trainers(history(60))], "z", at=600)
    save(tmp_path / "out", history(50))
    resumed = trainers(history(80, first=60))
    wandb_run(tmp_path, [config(TRAINER_CONFIG), *resumed], "a", at=900)
    seen = read(tmp_path)
    assert steps(seen.rows + seen.live_rows) == list(range(10, 81, 10))
    assert (steps(seen.checkpoints), seen.max_steps) == ([50], 300)


def test_a_plain_scripts_trials_stay_apart_and_find_their_checkpoints(tmp_path):
    for name in "ab":
        wandb_run(tmp_path, [config({"save_dir": "out"}), *ROWS[:9]], name, at=9)
    saved = put(tmp_path / "out/checkpoints/epoch=0-step=5.ckpt", at=5)
    found = [[file.path for file in each.other_checkpoints] for each in find_targets(str(tmp_path))]
    assert found == [[str(saved)]] * 2


def test_its_other_files_are_no_runs_and_no_signs_of_life(tmp_path):
    save(tmp_path, history(50))
    text = "".join(f"step {step} loss {1 / step:.4f}\n" for step in range(1, 30))
    put(tmp_path / "wandb/debug.log", text)
    put(wandb_run(tmp_path, []).parent / "files/output.log", text)
    (files,) = find_targets(str(tmp_path))
    assert (files.logs, files.activity_at) == ((), None)
