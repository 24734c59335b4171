"""Renamed runs, a state folder that is damaged or deleted, and what is left unwritten."""

import json
import os
import resource
import shutil
import time

import pytest

from tests.support.daemon import Daemon, Stepped, recorder, titles, watcher
from tests.support.preludes import sqlite_without_serialize
from tests.support.run_folders import T0, append, logged
from tests.support.runs import history, save
from tests.support.waiting import wait_for
from watcher.store.errors import StateError
from watcher.store.store import Store

NAN = "[critical] gpt: non_finite at step 175"


def log(run, rows):
    lines = [logged(row, at=time.time() - T0) | {"max_steps": 9999} for row in rows]
    append(run / "watcher_log.jsonl", lines, None)


def write(run, step, how):
    if how == "checkpoints":
        save(run, step, nan_at=175)
    else:
        log(run, history(step, nan_at=175)[0 if step == 200 else -10 :])


@pytest.mark.parametrize("how", ["checkpoints", "callback"])
def test_a_run_that_is_renamed_while_it_logs_repeats_nothing(tmp_path, how):
    calls = tmp_path / "calls"
    with Stepped(tmp_path, command=recorder(calls, "non_finite")) as daemon:
        write(daemon.runs / "gpt", 200, how)
        daemon.wait_for(lambda: daemon.logged("action"))
        (daemon.runs / "gpt").rename(tmp_path / "moving")
        write(tmp_path / "moving", 250, how)
        (tmp_path / "moving").rename(daemon.runs / "renamed")
        daemon.wait_for_step("renamed", 250)
        save(tmp_path / "again", 300, nan_at=175)  # Trainer knows only the old name
        (tmp_path / "again").rename(daemon.runs / "gpt")
        daemon.wait_for_step("gpt", 300)
        daemon.catch_up()
    assert daemon.alerts() == [NAN]
    assert len(calls.read_text().splitlines()) == 1


def test_a_rerun_with_the_same_seed_in_the_old_folder_is_news(tmp_path):
    with Stepped(tmp_path) as daemon:
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.wait_for(daemon.alerts)
        (daemon.runs / "gpt").rename(daemon.runs / "first-try")
        daemon.wait_for_step("first-try", 200)
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.catch_up()
        with daemon.store() as store:
            assert sorted(os.path.basename(each.run) for each in store.incidents(9)) == [
                "first-try",
                "gpt",
            ]
    assert daemon.alerts() == [NAN, NAN]


@pytest.mark.parametrize("running", [False, True])
@pytest.mark.parametrize("content", [b"", b"not a database" * 9999], ids=["empty", "garbage"])
def test_an_alert_that_waits_outlives_the_database(tmp_path, mail, running, content):
    calls = tmp_path / "calls"
    mail.down()
    with Daemon(tmp_path, notify=mail.url, command=recorder(calls, "non_finite")) as daemon:
        save(daemon.runs / "gpt", 200, nan_at=175, max_steps=200)
        wait_for(lambda: daemon.logged("action"))
        if not running:
            daemon.kill()
        (daemon.state_dir / "state.db").write_bytes(content)
        if not running:
            daemon.start()
        wait_for(lambda: any("was damaged" in title for title in daemon.alerts()))
        mail.up()
        daemon.catch_up()
        with daemon.store() as store:
            wait_for(lambda: store.detail(str(daemon.runs / "gpt")).charts)
    assert [each["title"] for each in daemon.logged("sent")].count(NAN) == 1
    assert len(calls.read_text().splitlines()) == 1


def test_a_deleted_state_folder_comes_back_whole_and_locked(tmp_path):
    with Daemon(tmp_path) as daemon:
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.catch_up()
        shutil.rmtree(daemon.state_dir, ignore_errors=True)
        wait_for(lambda: daemon.status("gpt"))
        assert "another watcher" in watcher("--config", daemon.config).stderr
        daemon.kill()
        daemon.start().catch_up()
    assert daemon.alerts().count(NAN) == 1


def test_the_daemon_that_loses_the_race_for_a_new_state_folder_leaves_it_alone(tmp_path):
    with Store(tmp_path / "state") as first:
        shutil.rmtree(tmp_path / "state")
        with Store(tmp_path / "state") as second:
            second.add_silence("second", None, until=9)
            with pytest.raises(StateError, match="another watcher"):
                first.guard()
            first.add_silence("first", None, until=9)
            first.close()
            with Store(tmp_path / "state", "reader") as reader:
                assert [each.run_glob for each in reader.silences(0)] == ["second"]


def test_a_full_state_disk_loses_no_alert_and_is_recovered_from(tmp_path, mail):
    def limit_files(size):
        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    with Daemon(tmp_path, notify=mail.url, prelude=sqlite_without_serialize) as daemon:
        daemon.catch_up()
        limit_files(0)
        save(daemon.runs / "gpt", 200, nan_at=175)
        wait_for(lambda: len(mail.messages) == 2)
        limit_files(resource.RLIM_INFINITY)
        wait_for(lambda: len(mail.messages) == 3)
        daemon.catch_up()
        daemon.kill()
        daemon.start().catch_up()
    host = os.uname().nodename
    assert sorted(titles(mail)) == [NAN, f"[resolved] {host}: state", f"[warning] {host}: state"]


def test_rows_that_were_not_stored_are_read_again_after_a_kill_and_told_once(tmp_path):
    calls, rows = tmp_path / "calls", history(1200, spike_at=1015, nan_at=1150)
    with Daemon(tmp_path, command=recorder(calls, "non_finite")) as daemon:
        run = daemon.runs / "gpt"
        log(run, rows[:199])
        daemon.catch_up()
        log(run, rows[199:200])
        daemon.wait_for_step("gpt", 1000)
        with daemon.store() as store:
            assert store.record(str(run)).run.seen.step == 995
        for first in range(200, 240, 5):
            for row in rows[first : first + 5]:
                log(run, [row])
                daemon.look()
            daemon.wait_for_step("gpt", row["step"])
            wait_for(lambda row=row: row["step"] < 1150 or daemon.logged("action"))
            daemon.catch_up()
            daemon.kill()
            daemon.start()
        daemon.catch_up()
    assert daemon.alerts() == [
        "[warning] gpt: loss_spike at step 1015",
        "[resolved] gpt: loss_spike",
        "[critical] gpt: non_finite at step 1150",
    ]
    assert json.loads(calls.read_text())["step"] == 1150


def test_a_finished_run_keeps_its_history_through_restarts_and_can_go_on(tmp_path):
    with Stepped(tmp_path) as daemon:
        save(daemon.runs / "gpt", 150, max_steps=150)
        daemon.catch_up()
        daemon.stop()
        daemon.start().catch_up()
        save(daemon.runs / "gpt", 175, spike_at=175)  # only the earlier rows make it a spike
        daemon.wait_for(lambda: len(daemon.alerts()) == 2)
        with daemon.store() as store:
            assert len(store.detail(str(daemon.runs / "gpt")).charts[0].points) == 35
    assert daemon.alerts()[1] == "[warning] gpt: loss_spike at step 175"
