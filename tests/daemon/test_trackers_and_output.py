"""Printed output, wandb and MLflow, through the real daemon."""

import math
import os
import time

import pytest

from tests.support.daemon import Stepped, watcher
from tests.support.run_folders import put, save
from tests.support.trackers import Database, FileStore, exited, logged, sample, wandb_run

HOUR = 3600
ROWS = [{"step": step, "loss": 3 / step if step <= 30 else math.nan} for step in range(1, 41)]


def printed(rows):
    return "".join(f"step {row['step']} loss {row['loss']:.3f}\n" for row in rows)


def rules_told(daemon):
    daemon.catch_up()
    return [rule for title in daemon.alerts() for rule in ("non_finite", "stall") if rule in title]


@pytest.mark.parametrize("name", ["gpt/train.log", "logs/slurm-7.out"])
def test_a_printed_nan_is_told_once(tmp_path, name):
    with Stepped(tmp_path) as daemon:
        path = put(daemon.runs / name, "Loading the data\n")
        daemon.look()
        put(path, printed(ROWS[:30]), mode="ab")
        daemon.wait_for_step("gpt" if "gpt" in name else name, 30)
        put(path, printed(ROWS[30:]), mode="ab")
        daemon.wait_for(daemon.alerts)
        assert rules_told(daemon) == ["non_finite"]


@pytest.mark.parametrize("as_checkpoint", [False, True])
def test_a_structured_log_that_comes_late_and_lags_repeats_no_alert(tmp_path, as_checkpoint):
    with Stepped(tmp_path) as daemon:
        put(daemon.runs / "gpt/train.log", printed(ROWS))
        daemon.wait_for(daemon.alerts)
        for rows in (ROWS[6:18:5], ROWS[6:38:5]):
            if as_checkpoint:
                save(daemon.runs / "gpt", rows).touch()
            else:
                lines = "".join(f"{row['step']},{row['loss']}\n" for row in rows)
                put(daemon.runs / "gpt/metrics.csv", f"step,loss\n{lines}")
            daemon.wait_for_step("gpt", rows[-1]["step"])
        assert rules_told(daemon) == ["non_finite"]


@pytest.mark.parametrize(("scale", "alerts"), [(1, 1), (2, 2)], ids=["its own", "another job's"])
def test_a_first_checkpoint_does_not_repeat_what_its_job_printed(tmp_path, scale, alerts):
    with Stepped(tmp_path) as daemon:
        put(daemon.runs / "slurm-7.out", printed(ROWS))
        daemon.wait_for(daemon.alerts)
        save(daemon.runs / "gpt", [row | {"loss": scale * row["loss"]} for row in ROWS]).touch()
        daemon.wait_for_step("gpt", 40)
        assert rules_told(daemon) == ["non_finite"] * alerts


def test_check_tells_of_the_death_in_a_printed_log(tmp_path):
    path = put(tmp_path / "slurm-7.out", printed(ROWS[:30]))
    assert watcher("check", path).returncode == 0
    put(path, 'Traceback (most recent call last):\n  File "a.py", line 1\nKeyError: 1\n', mode="ab")
    # A time whose `st_mtime` is rounded below the same time in nanoseconds.
    now = int(time.time())
    times = (now * 10**9 + ns for ns in range(0, 10**9, 7))
    at = next(each for each in times if now + (each % 10**9) * 1e-9 < each / 1e9)
    os.utime(path, ns=(at, at))
    for target in (path, tmp_path):
        assert "KeyError: 1" in watcher("check", target, "--format", "json").stdout


def test_why_takes_a_trackers_file_and_a_run_in_a_database(tmp_path):
    run = Database(tmp_path)
    run.log(1, {"loss": 1.0}, 0)
    run.set_status("FAILED")
    for path in (run.file / "trial", wandb_run(tmp_path, [logged(1, ROWS[0]), exited(3)])):
        assert "(exception)" in watcher("why", path).stdout


@pytest.mark.parametrize("store", [FileStore, Database])
def test_each_mlflow_run_is_followed_apart(tmp_path, store):
    with Stepped(tmp_path) as daemon:
        healthy = store(daemon.runs, "a" * 32)
        healthy.log(1, {"loss": 1.0}, 0)
        daemon.look()
        failing = store(daemon.runs, "b" * 32)
        for row in ROWS:
            failing.log(row["step"], {"loss": row["loss"]}, row["step"])
            if row["step"] == 30:
                daemon.wait_for_step(str(failing.path.relative_to(daemon.runs)), 30)
        daemon.wait_for(lambda: any("non_finite" in title for title in daemon.alerts()))
        assert ["b" * 32 in title for title in daemon.alerts() if "non_finite" in title] == [True]


def test_wandb_shows_a_stall_only_by_going_on_without_rows(tmp_path):
    records = [logged(row["step"], row) for row in ROWS[:30]]
    with Stepped(tmp_path, rules={"stall": {"after": "10m"}}) as daemon:
        wandb_run(daemon.runs, records)
        daemon.advance(HOUR)
        assert daemon.status("wandb/offline-run-20260101_000000-a").step == 30
        assert rules_told(daemon) == []
        wandb_run(daemon.runs, [*records, sample(HOUR)])
        daemon.advance(HOUR)
        assert rules_told(daemon) == ["stall"]
