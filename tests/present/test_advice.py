import json
import pickle

import pytest

from tests.support.runs import history, save, state_text
from tests.support.weights import weights
from watcher.judging import judge_folder
from watcher.model.message import Role
from watcher.present.advice import other_ways, way_back


def notes(run, steps, *, limit=None, keeps=False, rows=None):
    for step in steps:
        file = save(
            run, step, rows=[r for r in rows or history(300, nan_at=175) if r["step"] <= step]
        )
        file.write_text(json.dumps(json.loads(file.read_text()) | {"save_steps": 50}))
        arguments = pickle.dumps({"save_total_limit": limit}, protocol=2)
        (file.parent / "training_args.bin").write_bytes(arguments)
    facts = way_back(judge_folder(str(run)), keeps=keeps)
    return " ".join(fact.text for fact in facts if fact.role is Role.CAVEAT)


@pytest.mark.parametrize(
    ("steps", "limit", "expected"),
    [
        ((150, 200), 2, "at the next save: copy it now, unless"),
        ((100, 150, 200), 3, "in 2 saves"),
        ((150, 200), None, "at the next save"),
        ((200, 250), 2, "of step 150, has already been deleted"),
    ],
)
def test_rotation_is_foretold(tmp_path, steps, limit, expected):
    assert expected in notes(tmp_path, steps, limit=limit)


def test_nothing_is_noted_where_nothing_rotates(tmp_path):
    assert notes(tmp_path, (50, 100, 150, 200)) == ""


def test_a_checkpoint_that_keeping_missed_is_owned_up_to(tmp_path):
    assert "has already been deleted" in notes(tmp_path, (100, 200), limit=1, keeps=True)


def test_the_best_checkpoint_is_gone(tmp_path):
    evals = [{"step": s, "eval_loss": 1 + abs(s - 100) / 200} for s in range(25, 301, 25)]
    rows = sorted(history(300) + evals, key=lambda row: row["step"])
    assert "best checkpoint, of step 100, has already" in notes(tmp_path, (250, 300), rows=rows)


def test_weights_without_an_optimizer_are_pointed_out(tmp_path):
    (save(tmp_path, 50).parent / "model.safetensors").write_bytes(weights(1))
    assert "no optimizer state" in notes(tmp_path, ())


def test_rolling_back_is_advised_before_the_dead_checkpoints_exist(tmp_path):
    save(tmp_path, 150)
    (tmp_path / "trainer_state.json").write_text(state_text(history(190, nan_at=175)))
    run, good = judge_folder(str(tmp_path)), tmp_path / "checkpoint-150"
    assert [fact.text for fact in way_back(run) if fact.is_to_copy] == [
        f"watcher run --resume {good} --lr-scale 0.1 -- YOUR_COMMAND"
    ]
    assert [fact.text for fact in other_ways(run)] == [
        f"watcher rollback {good}",
        f'resume_from_checkpoint="{good}"',
    ]


def test_an_old_best_checkpoint_is_explained_and_the_newest_sound_one_named(tmp_path):
    evals = [{"step": s, "eval_loss": 1 + abs(s - 100) / 200} for s in range(25, 276, 25)]
    rows = sorted(history(300, nan_at=280) + evals, key=lambda row: row["step"])
    said = notes(tmp_path, range(50, 301, 50), rows=rows)
    assert "Step 100 is offered because eval_loss has been worse" in said
    assert f"The newest sound checkpoint is {tmp_path}/checkpoint-250" in said


def test_an_unverified_checkpoint_among_verified_ones_is_pointed_out(tmp_path):
    (save(tmp_path, 50).parent / "model.safetensors").write_bytes(weights(1))
    assert "not verified: model.safetensors is in an unknown format" in notes(tmp_path, [100])
