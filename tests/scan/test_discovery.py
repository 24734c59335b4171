import os
import shutil

import pytest

from tests.support.run_folders import (
    T0,
    Follower,
    dump,
    history,
    put,
    read,
    read_run,
    save,
    state,
    steps,
)
from watcher.files.errors import Unreadable
from watcher.model.snapshot import KEPT_FOLDER, STOP_REQUEST
from watcher.scan.discovery import Finder, find_targets


def found(pattern, under):
    return sorted(os.path.relpath(run, under) for run in Finder(str(pattern)).scan().runs)


def test_runs_are_found_at_any_depth_and_inside_each_other(tmp_path):
    for name in ("a", "a/run-0", "x/y/z/b"):
        save(tmp_path / name, history(50))
    put(tmp_path / "root-only/trainer_state.json")
    put(tmp_path / "log-only/trainer_log.jsonl")
    put(tmp_path / "clone/last-checkpoint/trainer_state.json")
    assert found(tmp_path, tmp_path) == [
        "a",
        "a/run-0",
        "clone",
        "log-only",
        "root-only",
        "x/y/z/b",
    ]


@pytest.mark.parametrize("name", [".git/x", KEPT_FOLDER, "wandb/x", "best", "checkpoint-final"])
def test_copies_and_tool_folders_are_not_runs(tmp_path, name):
    save(tmp_path, history(50))
    finder = Finder(str(tmp_path))
    finder.scan()
    put(tmp_path / name / "trainer_state.json")
    assert finder.look(str(tmp_path / name)) is None
    assert list(finder.scan().runs) == [str(tmp_path)]


def test_links_count_once_and_loops_are_harmless(tmp_path):
    root, outside = tmp_path / "root", tmp_path / "outside"
    for run in (root / "z", outside / "run", tmp_path / "unwatched"):
        save(run, history(50))
    (root / "alias").symlink_to("z")
    (root / "far").symlink_to(outside)
    (outside / "back").symlink_to(root)
    (root / "self").symlink_to("self")
    (root / "up").symlink_to("..")
    (root / "z/last").symlink_to("checkpoint-50")
    (root / "z/last-checkpoint").symlink_to("last")
    (tmp_path / "link").symlink_to(root)
    scan = Finder(str(tmp_path / "link")).scan()
    assert {run: files.found_as for run, files in scan.runs.items()} == {
        str(root / "z"): str(tmp_path / "link/z"),
        str(outside / "run"): str(tmp_path / "link/far/run"),
    }
    assert (scan.roots, scan.lost) == ([str(root)], {})
    assert len(scan.runs[str(root / "z")].states) == 1


def test_globs_and_literal_brackets(tmp_path):
    for name in ("u1/pre", "u2/pre", "u2/other", "u[1]"):
        save(tmp_path / name, history(50))
    assert found(tmp_path / "*/pre", tmp_path) == ["u1/pre", "u2/pre"]
    assert found(tmp_path / "u[1]", tmp_path) == ["u[1]"]
    assert list(Finder(f"{tmp_path}/none*").scan().lost.values()) == ["no folder matches"]


def test_a_root_may_come_go_and_return(tmp_path):
    root = tmp_path / "root"
    finder = Finder(str(root))
    for _ in range(2):
        assert finder.scan().lost == {str(root): "no such file or directory"}
        save(root / "run", history(50))
        assert list(finder.scan().runs) == [str(root / "run")]
        shutil.rmtree(root)


def test_a_folder_that_cannot_be_listed_is_reported(tmp_path):
    save(tmp_path / "run", history(50))
    # Root may list anything, but not a path longer than the system's limit.
    folder = os.open(tmp_path, os.O_RDONLY)
    for _ in range(18):
        os.mkdir("d" * 250, dir_fd=folder)
        folder, parent = os.open("d" * 250, os.O_RDONLY, dir_fd=folder), folder
        os.close(parent)
    os.close(folder)
    scan = Finder(str(tmp_path)).scan()
    assert (len(scan.runs), list(scan.lost.values())) == (1, ["file name too long"])
    problems = [read_run(files, None)[0].problem for files in find_targets(str(tmp_path))]
    assert problems == [f"{next(iter(scan.lost))}: file name too long", None]


def test_a_snapshot_changes_exactly_when_the_run_does(tmp_path):
    old = save(tmp_path, history(50))
    save(tmp_path, history(100))
    finder = Finder(str(tmp_path))
    last = finder.scan().runs[str(tmp_path)]

    def changed():
        nonlocal last
        before, last = last, finder.look(str(tmp_path))
        assert last == finder.scan().runs[str(tmp_path)]
        return before != last

    assert not changed()
    put(tmp_path / STOP_REQUEST)
    put(old.parent / "model.safetensors")
    assert not changed()
    for path in (old, tmp_path / "logging.jsonl", tmp_path / KEPT_FOLDER / "x/trainer_state.json"):
        put(path, "changed")
        assert changed()
        assert not changed()


def test_signs_of_life(tmp_path):
    save(tmp_path, history(50))
    follower = Follower(tmp_path)
    for name in (
        STOP_REQUEST,
        f"{KEPT_FOLDER}/x.log",
        "wandb/debug.log",
        "_watcher-stacks/0.log",
        "nested/logging.jsonl",
    ):
        put(tmp_path / name)
    assert follower.look().activity_at is None
    signs = ["plots/a/render.log", "debug.log", "tmp-checkpoint-100/step/shard.pt"]
    for at, name in enumerate(signs * 2, 1000):
        put(tmp_path / name, at=at)
        seen = follower.look()
        assert (seen.activity_at, seen.progress_at) == (T0 + at, T0 + 500)


@pytest.mark.parametrize("name", ["with space", "実験", os.fsdecode(b"caf\xe9")])
def test_any_folder_name(tmp_path, name):
    save(tmp_path / name, history(50), best_model_checkpoint=f"{name}/checkpoint-50")
    put(tmp_path / name / "checkpoint-60/trainer_state.json", "{")
    follower = Follower(tmp_path / name)
    follower.look()
    assert follower.look().best_checkpoint == str(tmp_path / name / "checkpoint-50")


def test_a_checkpoint_is_judged_as_of_itself(tmp_path):
    paths = [save(tmp_path, history(step)) for step in (50, 100, 150)]
    for target in (paths[1], paths[1].parent):
        assert find_targets(str(target))[0].run == str(tmp_path)
        assert (read(target).step, steps(read(target).checkpoints)) == (100, [50, 100])


def test_a_state_file_stands_for_its_folder_and_any_other_for_itself(tmp_path):
    for name, run in (("trainer_state.json", ""), ("copy.txt", "copy.txt")):
        path = put(tmp_path / name, dump(state(history(50))))
        assert find_targets(str(path))[0].run == str(tmp_path / run)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("gone", "no such file"), ("empty", "holds no run"), ("checkpoint-5", "no trainer_state")],
)
def test_a_target_without_a_run_is_refused(tmp_path, name, cause):
    (tmp_path / "empty").mkdir()
    (tmp_path / "checkpoint-5").mkdir()
    with pytest.raises(Unreadable, match=f"{name}: .*{cause}"):
        find_targets(str(tmp_path / name))
