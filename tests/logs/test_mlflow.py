"""MLflow's file store and its SQLite store."""

import math
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.daemon import REPOSITORY
from tests.support.run_folders import Follower, history, put, read, save, steps
from tests.support.trackers import TRAINER_CONFIG, Database, FileStore
from watcher.files.errors import Unreadable
from watcher.logs.formats import log_stamp
from watcher.model.snapshot import Ending
from watcher.scan.discovery import Finder, find_targets

WRITER = """
import pathlib, sys
from tests.support.trackers import Database
run = Database(pathlib.Path(sys.argv[1]))
for step in range(1, 301):
    run.log(step, {"loss": 1 / step}, step)
    print(flush=True)
"""


@pytest.fixture(params=[FileStore, Database])
def store(request):
    return request.param


def follower_of(run, project):
    follower = Follower(run.path)
    follower.finder = Finder(str(project))
    return follower


def test_points_make_rows_once_and_keep_nan_and_infinity(store, tmp_path):
    run = store(tmp_path)
    follower, losses = follower_of(run, tmp_path), [2.0, 0.0, math.nan, math.inf, -math.inf]
    for step, loss in enumerate(losses, 1):
        run.log(step, {"train/loss": loss}, step * 10)
        run.log(step, {"lr": 0.1}, step * 10 + 2)
        run.log(900, {"system/cpu": 5.0}, step * 10 + 3)
        follower.look()
    assert repr([float(row.loss) for row in follower.history]) == repr(losses)
    assert [(row.step, row.learning_rate) for row in follower.history] == [
        (step, 0.1) for step in range(1, 6)
    ]


def test_a_step_with_a_fraction_is_rounded(tmp_path):
    run = Database(tmp_path)
    for time in range(3):
        run.log(10 * time + 0.75, {"loss": 1.0}, time)
    assert repr(steps(read(tmp_path).live_rows)) == "[1, 11, 21]"


def test_points_with_no_step_are_counted(store, tmp_path):
    run = store(tmp_path)
    for time in range(4):
        run.log(0, {"loss": 0.0}, time)
    assert steps(read(tmp_path).live_rows) == [0, 1, 2, 3]


def test_a_run_longer_than_one_portion(tmp_path):
    run = FileStore(tmp_path)
    for key in ("loss", "lr", "acc"):
        put(run.path / "metrics" / key, "".join(f"{n} 0.5 {n}\n" for n in range(1, 5001)) + "9 1")
    rows = read(tmp_path).live_rows
    assert [(row.step, len(row.values)) for row in rows] == [(n, 4) for n in range(1, 5001)]


@pytest.mark.parametrize(
    ("params", "summary", "status", "ending", "cause"),
    [
        ({}, False, "FINISHED", None, None),
        ({}, False, "FAILED", None, "exception"),
        (TRAINER_CONFIG, False, "RUNNING", None, None),
        (TRAINER_CONFIG, False, "FINISHED", None, "exception"),
        (TRAINER_CONFIG, True, "FINISHED", Ending.STOPPED_EARLY, None),
    ],
)
def test_finished_alone_is_no_success(store, tmp_path, params, summary, status, ending, cause):
    run = store(tmp_path, params=params)
    run.log(10, {"loss": 2.0}, 0)
    if summary:
        run.log(10, {"train_runtime": 5.0, "train_loss": 2.5}, 1)
    run.set_status(status)
    seen = read(tmp_path)
    assert (seen.ending, seen.failure and seen.failure.cause) == (ending, cause)


def test_trainers_run_is_one_with_its_checkpoints(store, tmp_path):
    run, follower = store(tmp_path, params=TRAINER_CONFIG), Follower(tmp_path / "out")
    follower.finder = Finder(str(tmp_path))
    (tmp_path / "out").mkdir()
    for row in history(120):
        run.log(row["step"], {"loss": row["loss"]}, row["step"] * 10_000)
        if row["step"] % 50 == 0:
            save(tmp_path / "out", history(row["step"]))
        follower.look()
    assert steps(follower.history) == list(range(10, 121, 10))
    assert steps(read(tmp_path).checkpoints) == [50, 100]


def test_runs_that_are_deleted_or_have_logged_nothing_are_left_out(store, tmp_path):
    kept, deleted, _ = (store(tmp_path, letter * 32) for letter in "abc")
    for run in (kept, deleted):
        run.log(1, {"loss": 1.0}, 0)
    deleted.set_status("deleted")
    assert [each.run for each in find_targets(str(tmp_path))] == [str(kept.path)]


def test_each_run_in_a_database_has_its_own_path_and_stamp(tmp_path):
    first, second = (Database(tmp_path, letter * 32) for letter in "ab")
    first.log(1, {"loss": 1.0}, 0)
    stamp = log_stamp(str(first.path))
    second.log(7, {"loss": 1.0}, 5000)
    assert log_stamp(str(first.path)) == stamp
    assert len(find_targets(str(first.file))) == 2
    assert read(second.path).step == read(second.file / ("b" * 32)).step == 7


def test_a_file_that_is_no_database_is_refused_by_name(tmp_path):
    with pytest.raises(Unreadable, match="MLflow's database"):
        find_targets(str(put(tmp_path / "mlflow.db", "x" * 2000)))


def test_a_database_in_wal_mode_shows_its_newest_rows(tmp_path):
    run = Database(tmp_path)
    with closing(sqlite3.connect(run.file)) as keeps_the_wal:
        keeps_the_wal.execute("PRAGMA journal_mode = WAL")
        keeps_the_wal.execute("SELECT * FROM runs").fetchall()
        for step in (1, 2):
            run.log(step, {"loss": 1.0}, step)
            assert read(tmp_path).step == step


def test_reading_never_makes_the_writer_wait(tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path]
    with subprocess.Popen(command, cwd=REPOSITORY, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        while writer.poll() is None:
            rows = read(tmp_path / "mlflow.db").live_rows
            assert steps(rows) == list(range(1, len(rows) + 1))
    assert (writer.returncode, read(tmp_path).step) == (0, 300)
