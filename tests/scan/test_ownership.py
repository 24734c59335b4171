"""Which logs and checkpoints belong to which run, in the folders that each trainer makes."""

import os

import pytest

from tests.support.events import arguments, opening, scalars
from tests.support.run_folders import dump, history, put, read, save, state
from watcher.files.errors import Unreadable
from watcher.files.run_files import UNNUMBERED
from watcher.scan.discovery import Finder, find_targets
from watcher.settings import RunLayout

EVENTS = "events.out.tfevents.1700000000.node.41.0"
LATER_EVENTS = "events.out.tfevents.1700009000.node.77.0"
LAUNCH = "runs/Dec25_11-58-00_node"
TRACKER = "latest_checkpointed_iteration.txt"
ROWS = '{"step": 10, "loss": 2.5}\n'


def events(path, output_dir=None):
    """Trainer's arguments, if there is an `output_dir`, and then one loss."""
    given = b"" if output_dir is None else arguments(output_dir=str(output_dir))
    put(path, opening() + given + scalars(10, {"train/loss": 2.5}))


def relative(files, to):
    return [os.path.relpath(file.path, to) for file in files]


def logs_by_run(root, layout=None):
    runs = Finder(str(root), layout or RunLayout()).scan().runs
    return {os.path.relpath(run, root): relative(each.logs, root) for run, each in runs.items()}


def saves_of(run, layout=None):
    (files,) = find_targets(str(run), layout or RunLayout())
    assert not files.unfinished
    return {os.path.relpath(f.path, run): f.number for f in files.other_checkpoints}


@pytest.mark.parametrize("saved", [True, False])
def test_trainers_launches_are_one_run_whatever_its_folder_was_once_called(tmp_path, saved):
    logs = [f"copy/{LAUNCH}/{EVENTS}", f"copy/runs/Dec26_09-00-00_node/{LATER_EVENTS}"]
    for log in logs:
        events(tmp_path / log, "out")
    events(tmp_path / f"copy/{LAUNCH}/1700000000.123456/events.out.tfevents.1700000000.node")
    save(tmp_path / "out", history(50))
    if saved:
        save(tmp_path / "copy", history(50))
    assert logs_by_run(tmp_path) == {"copy": logs, "out": []}


@pytest.mark.parametrize("given", ["{root}/out/a", "./out/a/", "out/a", "/container/mnt/out/a"])
def test_a_logging_dir_elsewhere_is_traced_to_its_run(tmp_path, given):
    (tmp_path / "out/a").mkdir(parents=True)
    events(tmp_path / "boards/a" / EVENTS, given.format(root=tmp_path))
    assert logs_by_run(tmp_path) == {"out/a": [f"boards/a/{EVENTS}"]}


def test_runs_may_share_a_logging_dir(tmp_path):
    evaluation = EVENTS[:-1] + "1"
    for name, output_dir in ((EVENTS, "a"), (evaluation, None), (LATER_EVENTS, "b")):
        events(tmp_path / "logs" / name, output_dir)
    for name in "ab":
        save(tmp_path / name, history(50))
    assert logs_by_run(tmp_path) == {
        "a": [f"logs/{EVENTS}", f"logs/{evaluation}"],
        "b": [f"logs/{LATER_EVENTS}"],
    }


def test_events_whose_run_is_out_of_sight_are_a_run(tmp_path):
    events(tmp_path / "boards/a" / EVENTS, "/nowhere/else")
    assert logs_by_run(tmp_path) == {"boards/a": [f"boards/a/{EVENTS}"]}


def test_an_event_file_is_no_run_until_it_says_whose_it_is(tmp_path):
    (tmp_path / "out").mkdir()
    log = put(tmp_path / "board" / EVENTS, opening())
    finder = Finder(str(tmp_path))
    assert not finder.scan().runs
    events(log, "out")
    assert list(finder.scan().runs) == [str(tmp_path / "out")]


@pytest.mark.parametrize(
    ("folders", "runs"),
    [
        (["fit/1/train", "fit/1/validation"], ["fit/1"]),
        (["titan/tb/20261225-1158", "titan/tb/20261226-0900/rank_0"], ["titan"]),
        (["gpt/tensorboard"], ["gpt"]),
        (["tb/a", "tb/b"], ["tb/a", "tb/b"]),
        ([LAUNCH, f"{LAUNCH}2"], [LAUNCH, f"{LAUNCH}2"]),
    ],
)
def test_other_trainers_folders(tmp_path, folders, runs):
    for folder in folders:
        events(tmp_path / folder / EVENTS)
    found = logs_by_run(tmp_path)
    assert sorted(found) == runs
    assert sum(map(len, found.values())) == len(folders)


def test_side_files_of_a_writer_are_no_runs_but_another_process_is(tmp_path):
    events(tmp_path / "exp" / EVENTS)
    events(tmp_path / "exp/loss_train" / (EVENTS[:-1] + "1"))
    events(tmp_path / "exp/second" / LATER_EVENTS)
    events(tmp_path / "profiled/events.out.tfevents.1.node.profile-empty")
    assert sorted(logs_by_run(tmp_path)) == ["exp", "exp/second"]


def test_a_run_is_never_above_what_is_watched(tmp_path):
    events(tmp_path / LAUNCH / EVENTS, tmp_path)
    assert logs_by_run(tmp_path / LAUNCH) == {".": [EVENTS]}


def test_lightning(tmp_path):
    run = tmp_path / "lightning_logs/version_3"
    events(run / EVENTS)
    put(run / "metrics.csv", "")
    for name in ("epoch=0-step=100.ckpt", "epoch=1-step=200-v1.ckpt", "last.ckpt"):
        put(run / "checkpoints" / name)
    assert logs_by_run(run.parent) == {
        "version_3": [f"version_3/{EVENTS}", "version_3/metrics.csv"]
    }
    assert saves_of(run) == {
        "checkpoints/epoch=0-step=100.ckpt": 100,
        "checkpoints/epoch=1-step=200-v1.ckpt": 200,
        "checkpoints/last.ckpt": UNNUMBERED,
    }


def test_a_table_of_scores_is_no_run(tmp_path):
    put(tmp_path / "scores/metrics.csv", "model,accuracy,steps_per_second\na,0.5,3\n")
    put(tmp_path / "run/metrics.csv", "sep=,\r\nepoch,step,train_loss\r\n0,49,2.5\r\n")
    assert logs_by_run(tmp_path) == {"run": ["run/metrics.csv"]}


@pytest.mark.parametrize(
    ("log", "complete", "mark", "incomplete"),
    [
        (f"tensorboard/{EVENTS}", "checkpoints/iter_0000010", f"../{TRACKER}", "iter_0000020"),
        (f"tensorboard/{EVENTS}", "iter_0000010", f"../{TRACKER}", "iter_0000020"),
        (f"tb/20261225-1158/{EVENTS}", "checkpoint/step-10", ".metadata", "step-20"),
        (
            f"tensorboard_log/math/7b/{EVENTS}",
            "checkpoints/math/7b/global_step_10",
            f"../{TRACKER}",
            "global_step_20",
        ),
    ],
)
def test_a_save_counts_once_its_trainer_marks_it(tmp_path, log, complete, mark, incomplete):
    events(tmp_path / log)
    put(tmp_path / complete / "weights")
    put(tmp_path / complete / mark, "10")
    put((tmp_path / complete).with_name(incomplete) / "weights")
    assert saves_of(tmp_path) == {complete: 10}
    assert read(tmp_path).problem is None


@pytest.mark.parametrize(
    ("log", "mark"), [("trainer_log.jsonl", "CHECKPOINT_COMPLETE"), ("logging.jsonl", TRACKER)]
)
def test_a_marked_checkpoint_needs_no_state_file(tmp_path, log, mark):
    put(tmp_path / log, ROWS, at=0)
    put(tmp_path / "checkpoint-10" / mark, "10")
    assert saves_of(tmp_path) == {"checkpoint-10": 10}
    assert read(tmp_path).problem is None


def test_a_folder_named_like_a_save_may_hold_runs(tmp_path):
    for name in ("step-1", "iter_2", "global_step_3"):
        save(tmp_path / name, history(50))
    assert len(logs_by_run(tmp_path)) == 3


@pytest.mark.parametrize(
    ("glob", "log"),
    [
        ("metrics.jsonl", "metrics.jsonl"),
        ("./logs/*.jsonl", "logs/rank0.jsonl"),
        ("*/metrics.jsonl", "a/metrics.jsonl"),
        ("**/metrics.jsonl", "a/b/metrics.jsonl"),
    ],
)
@pytest.mark.parametrize(
    ("pattern", "weights"),
    [
        ("step_{step}", "step_10/weights.pt"),
        ("step_{step}", "checkpoints/step_10/weights.pt"),
        ("saved/{step}", "saved/10/weights.pt"),
        ("model-{step}.pt", "model-10.pt"),
    ],
)
def test_a_users_layout(tmp_path, glob, log, pattern, weights):
    layout = RunLayout(logs=(glob,), checkpoints=pattern)
    put(tmp_path / "run" / log, ROWS)
    put(tmp_path / "run" / weights)
    assert logs_by_run(tmp_path, layout) == {"run": [f"run/{log}"]}
    assert saves_of(tmp_path / "run", layout) == {weights.removesuffix("/weights.pt"): 10}


def test_renamed_checkpoints_with_state_files_are_one_run(tmp_path):
    layout = RunLayout(checkpoints="step_{step}", keys=(("loss", "nll"),))
    for step in (100, 150):
        put(tmp_path / f"step_{step}/trainer_state.json", dump(state(history(step))), at=step)
    put(tmp_path / "step_200/model.safetensors")
    assert len(find_targets(str(tmp_path))) == 2
    (files,) = find_targets(str(tmp_path), layout)
    assert [file.number for file in files.states] == [100, 150]
    assert ([save.number for save in files.unfinished], files.keys) == ([200], layout.keys)
    (earlier,) = find_targets(str(tmp_path / "step_100"), layout)
    assert (earlier.run, earlier.as_of) == (str(tmp_path), files.states[0].path)
    with pytest.raises(Unreadable, match="incomplete"):
        find_targets(str(tmp_path / "step_200"), layout)


def test_each_folder_goes_by_its_own_layout_also_through_a_link(tmp_path):
    for name in ("mine", "theirs"):
        put(tmp_path / "real" / name / "rows.txt", ROWS)
    (tmp_path / "link").symlink_to("real")

    def layout_at(folder):
        return RunLayout(logs=("rows.txt",) if folder == str(tmp_path / "link/mine") else ())

    (files,) = find_targets(str(tmp_path / "link"), layout_at)
    assert files.run == str(tmp_path / "real/mine")


def test_a_lone_log_of_any_format(tmp_path):
    events(tmp_path / EVENTS)
    put(tmp_path / "history.csv", "step,loss\n10,2.5\n")
    put(tmp_path / "rows.txt", ROWS)
    for name in (EVENTS, "history.csv", "rows.txt"):
        assert read(tmp_path / name).step == 10


def test_verls_checkpoints_are_found_from_its_run_alone(tmp_path):
    run, saves = tmp_path / "tensorboard_log/math/7b", tmp_path / "checkpoints/math/7b"
    events(run / EVENTS)
    put(saves / "global_step_10/weights")
    put(saves / TRACKER, "10")
    (files,) = find_targets(str(run))
    assert [each.path for each in files.other_checkpoints] == [str(saves / "global_step_10")]
