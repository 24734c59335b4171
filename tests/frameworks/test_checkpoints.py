import itertools
import pickle
import shutil

import pytest

from tests.support.run_folders import (
    T0,
    Follower,
    Rewind,
    dump,
    history,
    put,
    read,
    read_run,
    save,
    state,
    steps,
)
from watcher.model.snapshot import Ending
from watcher.scan.discovery import find_targets


def saves(run, *numbers):
    return [save(run, history(step)) for step in numbers]


def redone(last):
    return history(100) + history(last, first=110, offset=1)


def test_a_rollback_rewinds_and_drops_the_abandoned_checkpoints(tmp_path):
    saves(tmp_path, 50, 100, 150, 200, 250, 300)
    follower = Follower(tmp_path)
    assert follower.look().ending is Ending.FINISHED
    save(tmp_path, redone(150), at=3001)
    for seen in (follower.look(), read(tmp_path)):
        assert (seen.rewind, seen.new_run, seen.step) == (Rewind.EVERYTHING, False, 150)
        assert (steps(seen.checkpoints), seen.ending) == ([50, 100, 150], None)
    save(tmp_path, redone(250), at=4000)
    seen = follower.look()
    assert (seen.rewind, steps(seen.checkpoints)) == (Rewind.NOTHING, [50, 100, 150, 250])


def test_a_resume_that_repeats_the_same_losses_is_still_a_resume(tmp_path):
    saves(tmp_path, 50, 100, 150)
    follower = Follower(tmp_path)
    follower.look()
    save(tmp_path, history(100), at=1510)
    assert follower.look().step == 100


def test_a_reused_folder_is_a_new_run(tmp_path):
    saves(tmp_path, 20, 300)
    put(tmp_path / "trainer_state.json", dump(state(history(300))), at=3001)
    follower = Follower(tmp_path)
    follower.look()
    save(tmp_path, history(50, offset=1), at=5000)
    seen = follower.look()
    assert (seen.new_run, seen.ending, steps(seen.checkpoints)) == (True, None, [50])


@pytest.mark.parametrize("order", list(itertools.permutations([50, 100, 150])))
def test_a_copy_in_any_order_gives_the_highest(tmp_path, order):
    for at, step in enumerate(order):
        save(tmp_path, history(step), at=at * 20)
    assert steps(read(tmp_path).checkpoints) == [50, 100, 150]


def test_a_slow_copy_shows_in_a_repeated_timing(tmp_path):
    first = [*history(50), {"eval_loss": 1.0, "eval_runtime": 1.2345, "step": 50}]
    save(tmp_path, first + history(100, first=60), at=0)
    save(tmp_path, first, at=9000)
    assert read(tmp_path).step == 100


def test_deleting_the_newest_keeps_what_was_known(tmp_path):
    _, last = saves(tmp_path, 50, 300)
    follower = Follower(tmp_path)
    follower.look()
    shutil.rmtree(last.parent)
    seen = follower.look()
    assert (seen.rewind, seen.step, seen.ending) == (Rewind.NOTHING, 300, Ending.FINISHED)
    assert (steps(seen.checkpoints), seen.progress_at) == ([50], T0 + 3000)


def test_a_checkpoint_that_vanishes_after_the_scan_is_no_problem(tmp_path):
    _, last = saves(tmp_path, 50, 100)
    (files,) = find_targets(str(tmp_path))
    shutil.rmtree(last.parent)
    seen, _ = read_run(files, None)
    assert (seen.step, seen.problem) == (50, None)


def test_a_bad_newest_file_is_a_problem_until_it_is_whole(tmp_path):
    saves(tmp_path, 50)
    follower = Follower(tmp_path)
    follower.look()
    path = put(tmp_path / "checkpoint-100/trainer_state.json", "{", at=1000)
    for seen in (follower.look(), follower.look(), read(tmp_path)):
        assert str(path) in seen.problem
        assert (seen.step, seen.max_steps, steps(seen.checkpoints)) == (50, 300, [50])
    saves(tmp_path, 100)
    seen = follower.look()
    assert (seen.problem, steps(seen.rows)) == (None, [60, 70, 80, 90, 100])


def test_a_bad_older_file_is_only_a_note(tmp_path):
    old, _ = saves(tmp_path, 50, 100)
    put(old, "{", at=500)
    seen = read(tmp_path)
    assert (seen.problem, steps(seen.checkpoints), len(seen.notes)) == (None, [100], 1)


@pytest.mark.parametrize(
    "names",
    [
        ["checkpoint-100/model.safetensors"],
        ["tmp-checkpoint-100/trainer_state.json"],
        ["checkpoint-100/checkpoint-is-incomplete.txt", "checkpoint-100/trainer_state.json"],
    ],
)
def test_an_unfinished_save_is_a_problem_until_a_later_one(tmp_path, names):
    saves(tmp_path, 50)
    for name in names:
        put(tmp_path / name, dump(state(history(100))), at=1000)
    seen = read(tmp_path)
    assert (seen.saving, seen.step, "checkpoint-100" in seen.problem) == (True, 50, True)
    saves(tmp_path, 150)
    assert read(tmp_path).problem is None


def test_a_checkpoint_being_rotated_away_is_not_a_save(tmp_path):
    old, _ = saves(tmp_path, 50, 100)
    old.unlink()
    assert read(tmp_path).problem is None


def flags(counter):
    stopper = {
        "args": {"early_stopping_patience": 3},
        "attributes": {"early_stopping_patience_counter": counter},
    }
    control = {"args": {"should_training_stop": True}}
    return {"TrainerControl": control, "EarlyStoppingCallback": stopper}


@pytest.mark.parametrize(
    ("callbacks", "ending"),
    [(flags(3), Ending.STOPPED_EARLY), (flags(1), Ending.INTERRUPTED), ("odd", None)],
)
def test_the_stop_flag(tmp_path, callbacks, ending):
    save(tmp_path, history(50), stateful_callbacks=callbacks)
    assert read(tmp_path).ending is ending


def test_a_summary_ends_only_its_own_launch(tmp_path):
    rows = [*history(50), {"train_loss": 2.0, "train_runtime": 9.0, "step": 50}]
    rows.append({"eval_loss": 1.0, "step": 50})
    put(tmp_path / "trainer_state.json", dump(state(rows)), at=500)
    follower = Follower(tmp_path)
    assert follower.look().ending is Ending.STOPPED_EARLY
    save(tmp_path, rows + history(100, first=60))
    assert follower.look().ending is None


@pytest.mark.parametrize(
    ("name", "content", "at", "ending"),
    [
        ("model.safetensors", "x", 600, Ending.STOPPED_EARLY),
        ("model.safetensors", "x", 400, None),
        ("train_results.json", '{"epoch": 0.5}', 600, Ending.STOPPED_EARLY),
        ("all_results.json", '{"epoch": 2.34}', 600, Ending.FINISHED),
        ("all_results.json", "", 600, None),  # an evaluation's, half written or on a full disk
        ("all_results.json", '{"epoch": 0.4, "eval_', 600, None),
        ("train_results.json", "", 600, Ending.STOPPED_EARLY),
    ],
)
def test_final_files_hint_at_an_end(tmp_path, name, content, at, ending):
    saves(tmp_path, 50)
    put(tmp_path / name, content, at)
    assert read(tmp_path).ending is ending


@pytest.mark.parametrize(("pushes", "ending"), [(True, None), (False, Ending.STOPPED_EARLY)])
def test_weights_copied_for_the_hub_are_no_end(tmp_path, pushes, ending):
    saves(tmp_path, 50)
    put(tmp_path / "model.safetensors", at=600)
    put(tmp_path / "training_args.bin", pickle.dumps({"push_to_hub": pushes}, protocol=2))
    assert read(tmp_path).ending is ending
