"""What the daemon must live through."""

import os
import random
import resource
import shutil
import signal
import sqlite3
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace
from watchdog.observers import inotify_c

from tests.support.daemon import Daemon, Stepped, recorder, titles
from tests.support.preludes import SQLITE_GAVE_UP, impatient_sqlite
from tests.support.runs import save
from tests.support.storage_calls import intercepted_calls
from tests.support.waiting import wait_for
from watcher.daemon.health import FAILING_WARNING
from watcher.engine.ledger import Ledger
from watcher.history.history import History
from watcher.jobs.probes.host import Probes, Readings
from watcher.model.codec import pack
from watcher.model.rows import Memory
from watcher.present.views import View
from watcher.rules.loss import LossRise
from watcher.rules.memory_ceiling import MemoryCeiling
from watcher.scan import inotify
from watcher.store.records import Changes
from watcher.store.store import Store

NAN = "[critical] gpt: non_finite at step 175"


def test_thirty_failing_runs_are_all_reported_through_kills_and_an_outage(tmp_path, mail, slack):
    rng = random.Random(0)
    names = [f"trial-{n:02}" for n in range(30)]
    mail.down()
    slack.down()
    with Daemon(tmp_path, notify={"mail": mail.url, "slack": slack.url}) as daemon:
        for first in range(0, 30, 6):
            for name in names[first : first + 6]:
                save(daemon.runs / name, 200, nan_at=175)
            time.sleep(rng.choice([0, 0.005, 0.02, 0.3]))
            daemon.kill()
            daemon.start()
        wait_for(lambda: all(daemon.status(name) for name in names))
        daemon.kill()  # or an attempt that began before the last alerts might get through
        mail.up()
        slack.up()
        daemon.start().catch_up()
    for server in (mail, slack):
        (digest,) = server.messages
        assert [digest.text.count(f"{name}: non_finite") for name in names] == [1] * 30


def test_a_hanging_destination_delays_no_other(tmp_path, mail, slack):
    slack.hang()
    with Stepped(tmp_path, notify={"slack": slack.url, "mail": mail.url}) as daemon:
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.wait_for(lambda: mail.messages and slack.held)
        assert not daemon.logged("delivery failed")  # so the hanging attempt has not ended


def test_a_destination_that_keeps_failing_is_reported_through_the_others(tmp_path, mail, slack):
    slack.down()
    with Store(tmp_path / "state") as store:  # an outage that began before this start
        store.mark_failed("slack", "refused", time.time() - FAILING_WARNING)
    save(tmp_path / "runs/gpt", 200, nan_at=175)
    with Stepped(tmp_path, notify={"slack": slack.url, "mail": mail.url}) as daemon:
        daemon.wait_for(lambda: len(mail.messages) == 2)
        slack.up()
        daemon.wait_for(lambda: len(mail.messages) == 3)
    assert sorted(each.split()[0] for each in titles(mail)[:2]) == ["[critical]", "[warning]"]
    assert titles(mail)[2].startswith("[resolved]")
    assert any("Messages to slack have failed" in each.text for each in mail.messages)
    assert titles(slack) == [NAN]


def test_a_root_that_appears_later_or_is_a_symlink_is_watched(tmp_path, mail):
    with Stepped(tmp_path, notify=mail.url, watch=["runs", "later"]) as daemon:
        daemon.catch_up()
        save(tmp_path / "elsewhere/gpt", 200, nan_at=175)
        (tmp_path / "later").symlink_to("elsewhere")
        daemon.wait_for(lambda: mail.messages)
    assert titles(mail) == [NAN]


def test_a_run_that_two_watched_paths_reach_is_judged_once(tmp_path, mail):
    (tmp_path / "alias").symlink_to("runs")
    with Stepped(tmp_path, notify=mail.url, watch=["runs", "alias"]) as daemon:
        for step in (150, 200, 250):
            save(daemon.runs / "gpt", step, nan_at=175)
            daemon.wait_for_step("gpt", step)
        daemon.catch_up()
    assert titles(mail) == [NAN]


@pytest.mark.parametrize("loss", ["renamed", "deleted", "unreadable"])
def test_a_lost_root_is_one_alert_not_a_stall_for_each_run(tmp_path, mail, loss):
    rules = {"stall": {"after": "1h"}}
    with Stepped(tmp_path, notify=mail.url, rules=rules) as daemon:
        for name in "abc":
            save(daemon.runs / name, 100)
        daemon.look()
        if loss == "deleted":
            shutil.rmtree(daemon.runs)
        else:
            daemon.runs.rename(tmp_path / "away")
        if loss == "unreadable":  # permissions do not stop root, but a loop does
            daemon.runs.symlink_to(daemon.runs)
        daemon.advance(60)
        daemon.advance(2 * 3600)
        daemon.catch_up()
        assert titles(mail) == [f"[critical] {daemon.runs}: unreadable"]
        daemon.runs.unlink(missing_ok=True)
        if loss != "deleted":
            (tmp_path / "away").rename(daemon.runs)
        save(daemon.runs / "gpt", 200, nan_at=175, at=daemon.clock.time())
        daemon.wait_for(lambda: len(mail.messages) >= 3)
    assert set(titles(mail)[1:3]) == {f"[resolved] {daemon.runs}: unreadable", NAN}


def test_under_a_glob_a_deleted_run_is_no_loss_but_losing_them_all_is_one(tmp_path):
    with Stepped(tmp_path, watch="runs/*") as daemon:
        for name in "abc":
            save(daemon.runs / name, 100)
            daemon.wait_for_step(name, 100)
        daemon.catch_up()  # or its checkpoint is being linked meanwhile
        shutil.rmtree(daemon.runs / "a")
        daemon.wait_for(lambda: daemon.status("a") is None)
        daemon.runs.rename(tmp_path / "away")
        daemon.advance(60)
        daemon.wait_for(daemon.alerts)
        (tmp_path / "away").rename(daemon.runs)
        daemon.wait_for(lambda: len(daemon.alerts()) == 2)
    assert daemon.alerts() == [
        f"[critical] {daemon.runs}: unreadable",
        f"[resolved] {daemon.runs}: unreadable",
    ]


def test_a_forbidden_root_and_a_new_forbidden_folder_are_reported(tmp_path, monkeypatch):
    def denying(call):
        def guarded(path, *args, **options):
            if str(path).startswith(str(tmp_path)) and "private" in str(path):
                raise PermissionError(13, "Permission denied")
            return call(path, *args, **options)

        return guarded

    for folder in ("private", "runs/private-from-the-start"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.setattr(os, "scandir", denying(os.scandir))
    monkeypatch.setattr(os, "lstat", denying(os.lstat))
    with Stepped(tmp_path, watch=["runs", "private"]) as daemon:
        daemon.advance(60)
        (daemon.runs / "private-run").mkdir()
        daemon.catch_up()
    assert daemon.alerts() == [
        f"[warning] {tmp_path}/private: unreadable",
        f"[warning] {daemon.runs}/private-run: unreadable",
    ]


def test_a_mount_that_hangs_holds_up_no_other_root(tmp_path, mail):
    mount, answers, is_stuck = tmp_path / "nfs", threading.Event(), threading.Event()

    def call(_):
        if not answers.is_set():
            is_stuck.set()
            answers.wait()

    def a_second_later():
        daemon.clock.advance(1)  # more would look like a pause of the whole process
        return daemon.alerts()

    save(mount / "remote", 100)
    answers.set()
    watch = ["runs", {"path": "nfs", "rules": {"unreadable": {"after": "30s"}}}]
    daemon = Stepped(tmp_path, notify=mail.url, watch=watch)
    with intercepted_calls(mount, call), daemon:
        daemon.catch_up()
        answers.clear()
        daemon.wait_for(a_second_later)
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.wait_for(lambda: len(mail.messages) == 2)
        answers.set()
        daemon.wait_for(lambda: len(mail.messages) == 3)
        is_stuck.clear()
        answers.clear()
        daemon.wait_for(is_stuck.is_set)  # and it still stops when told to
    answers.set()
    assert titles(mail)[:3] == [
        f"[critical] {mount}: unreadable",
        NAN,
        f"[resolved] {mount}: unreadable",
    ]


def test_events_wake_the_scan_even_after_the_root_is_replaced(tmp_path, mail):
    root = tmp_path / "disk/runs"
    root.mkdir(parents=True)
    with Stepped(tmp_path, notify=mail.url, watch=str(root), scan_interval="1h") as daemon:
        daemon.catch_up()
        root.parent.rename(tmp_path / "old")
        save(root / "first", 100)
        (tmp_path / "old/runs/trainer_state.json").touch()  # wakes the scan that must renew it
        daemon.wait_for_step("first", 100)
        daemon.catch_up()
        save(root / "gpt", 200, nan_at=175)
        daemon.wait_for(lambda: mail.messages)
    assert titles(mail) == [NAN]


def exhaust_inotify(monkeypatch):
    def refuse(*args, **options):
        raise OSError(28, "inotify watch limit reached")

    monkeypatch.setattr(inotify_c.InotifyFD, "add_callback", refuse)


def remove_watchdogs_module(monkeypatch):
    monkeypatch.setitem(sys.modules, inotify_c.__name__, None)


def rename_a_flag_in_watchdogs_module(monkeypatch):
    monkeypatch.delattr(inotify_c.InotifyConstants, "IN_ONESHOT")


def change_a_call_in_watchdogs_module(monkeypatch):
    monkeypatch.setattr(inotify_c.InotifyFD, "add_callback", lambda self: None)


@pytest.mark.parametrize(
    "break_events",
    [
        exhaust_inotify,
        remove_watchdogs_module,
        rename_a_flag_in_watchdogs_module,
        change_a_call_in_watchdogs_module,
    ],
)
def test_without_file_events_scans_still_find_everything(tmp_path, mail, monkeypatch, break_events):
    monkeypatch.delitem(sys.modules, inotify.__name__)
    break_events(monkeypatch)
    with Stepped(tmp_path, notify=mail.url) as daemon:
        daemon.catch_up()
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.wait_for(lambda: mail.messages)
        daemon.catch_up()
    assert titles(mail) == [NAN]
    assert len(daemon.logged("no file events; changes show at each scan")) == 1


def test_an_overflow_of_the_event_queue_loses_nothing(tmp_path, mail):
    queue = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    with Daemon(tmp_path, notify=mail.url, scan_interval="1h") as daemon:
        daemon.catch_up()
        daemon.process.send_signal(signal.SIGSTOP)
        for n in range(min(queue, 100_000) + 1):  # the kernel merges only equal neighbours
            (daemon.runs / f"noise-{n % 2}").write_bytes(b"")
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.process.send_signal(signal.SIGCONT)
        wait_for(lambda: mail.messages)
    assert titles(mail) == [NAN]


@pytest.mark.parametrize("hours", [12, -12])
def test_a_clock_jump_or_a_suspend_neither_makes_nor_hides_a_stall(tmp_path, mail, hours):
    watch = [
        {"path": "runs", "rules": {"stall": {"after": "6h"}}},
        {"path": "runs/hung", "rules": {"stall": {"after": "1h"}}},
    ]
    with Stepped(tmp_path, notify=mail.url, watch=watch) as daemon:
        for name in ("fine", "hung"):
            save(daemon.runs / name, 100)
            daemon.wait_for_step(name, 100)
        daemon.clock.jump(hours * 3600)
        daemon.catch_up()
        assert not mail.messages
        daemon.advance(2 * 3600)
        daemon.wait_for(lambda: mail.messages)
        save(daemon.runs / "fine", 150)
        daemon.catch_up()
    assert titles(mail) == ["[critical] hung: stall at step 100"]


@pytest.mark.parametrize("running", [False, True])
def test_a_damaged_database_is_set_aside_and_watching_goes_on(tmp_path, mail, running):
    with Stepped(tmp_path, notify=mail.url) as daemon:
        daemon.catch_up()
        if not running:
            daemon.stop()
        with (daemon.state_dir / "state.db").open("r+b") as file:
            file.write(b"not a database" * 999)
        if not running:
            daemon.start()
        daemon.wait_for(lambda: mail.messages)
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.catch_up()
    assert "stored state was damaged" in titles(mail)[0]
    assert titles(mail)[1:] == [NAN]
    assert len(list(daemon.state_dir.glob("state.db.damaged-*"))) == 1


def test_a_locked_database_is_waited_out_and_never_replaced(tmp_path, mail):
    mail.down()
    with Daemon(tmp_path, notify=mail.url, prelude=impatient_sqlite) as daemon:
        save(daemon.runs / "gpt", 200, nan_at=175)
        wait_for(daemon.alerts)
        with closing(sqlite3.connect(daemon.state_dir / "state.db", isolation_level=None)) as other:
            other.execute("BEGIN EXCLUSIVE")
            wait_for(lambda: len(daemon.logged(SQLITE_GAVE_UP)) >= 2)
            assert daemon.process.poll() is None
            daemon.kill()
            with pytest.raises(AssertionError, match="database is locked"):
                daemon.start()
        mail.up()
        daemon.start().catch_up()
    assert titles(mail) == [NAN]


def test_a_failure_to_draw_does_not_cost_the_message(tmp_path, mail, monkeypatch):
    monkeypatch.setattr(View, "close_up", lambda *_: 1 / 0)
    with Stepped(tmp_path, notify=mail.url) as daemon:
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.catch_up()
    assert titles(mail) == [NAN]


def test_a_command_that_cannot_be_recorded_is_not_run(tmp_path, mail):
    calls = tmp_path / "calls"
    with Daemon(tmp_path, notify=mail.url, command=recorder(calls, "non_finite")) as daemon:
        daemon.catch_up()
        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (0, 0))
        save(daemon.runs / "gpt", 200, nan_at=175)
        wait_for(lambda: any("was not run" in message.text for message in mail.messages))
    assert not calls.exists()


@pytest.mark.parametrize("other_damage", [False, True])
def test_a_stored_history_that_no_longer_opens_is_rebuilt_from_the_files(
    tmp_path, mail, other_damage
):
    with Stepped(tmp_path, notify=mail.url) as daemon:
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.catch_up()
        daemon.stop()
        with Store(daemon.state_dir) as store:
            records = store.records()
            for record in records:
                cache = replace(record.run.seen.cache, history=pack(["of another shape"]))
                record.run.seen = replace(record.run.seen, cache=cache)
            store.commit(Changes(runs=records))
            if other_damage:  # after which every run is stored again, before any is read
                store.database.write([("UPDATE meta SET value = x'c0'", [])])
        daemon.start()
        save(daemon.runs / "gpt", 250, nan_at=175)
        daemon.wait_for_step("gpt", 250)
        daemon.catch_up()
    notices = [f"[warning] {os.uname().nodename}: stored state was damaged"] * other_damage
    assert titles(mail) == [NAN, *notices]


def test_a_rule_that_raises_is_reported_and_the_others_go_on(tmp_path, mail, monkeypatch):
    monkeypatch.setattr(LossRise, "judge", lambda *_: 1 / 0)
    with Stepped(tmp_path, notify=mail.url) as daemon:
        for step in (150, 200):
            save(daemon.runs / "gpt", step, nan_at=175)
            daemon.wait_for_step("gpt", step)
        daemon.catch_up()
    assert titles(mail) == ["[warning] gpt: internal_error at step 150", NAN]
    assert "ZeroDivisionError" in mail.messages[0].text


def test_a_run_that_cannot_be_published_is_reported_once_and_is_unhealthy(
    tmp_path, mail, monkeypatch
):
    prune = Ledger.prune
    monkeypatch.setattr(Ledger, "prune", lambda _: 1 / 0)
    with Stepped(tmp_path, notify=mail.url) as daemon:
        save(daemon.runs / "gpt", 100)
        daemon.wait_for(lambda: mail.messages)
        with daemon.store() as store:
            assert "ZeroDivisionError" in store.health().problems[0]
        assert sum("exc_info" in each for each in daemon.logged()) == 1
        monkeypatch.setattr(Ledger, "prune", prune)
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.advance(60)
        daemon.wait_for(lambda: len(mail.messages) == 3)
    subject = f"{daemon.runs}/gpt: internal_error"
    assert sorted(titles(mail)) == [NAN, f"[resolved] {subject}", f"[warning] {subject}"]


def test_rows_that_could_not_be_judged_are_read_again(tmp_path, monkeypatch):
    feed, failures = History.feed, []

    def fail_once(self, rows, *args):
        if not failures and any(row.step == 175 for row in rows):
            failures.append(save(daemon.runs / "gpt", 250, spike_at=175))
            raise ZeroDivisionError
        return feed(self, rows, *args)

    monkeypatch.setattr(History, "feed", fail_once)
    with Stepped(tmp_path) as daemon:
        save(daemon.runs / "gpt", 150)
        daemon.wait_for_step("gpt", 150)
        save(daemon.runs / "gpt", 200, spike_at=175)
        daemon.wait_for(lambda: any("loss_spike" in title for title in daemon.alerts()))
    assert failures


def test_a_rule_that_raises_about_the_host_is_reported_and_watching_goes_on(
    tmp_path, mail, monkeypatch
):
    def judge(self, rows, context, true=MemoryCeiling.judge):
        return true(self, rows, context) if rows[0].step else 1 / 0

    full = (Memory(pool="host RAM", used=9, capacity=10, accelerator=False),)
    monkeypatch.setattr(MemoryCeiling, "judge", judge)
    monkeypatch.setattr(Probes, "read", lambda *_: Readings(host=full, by_run={}, blind=None))
    with Stepped(tmp_path, notify=mail.url) as daemon:
        daemon.wait_for(lambda: mail.messages)
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.catch_up()
    assert titles(mail) == [f"[warning] memory on {os.uname().nodename}: internal_error", NAN]


def test_a_fifo_and_a_symlink_loop_hang_nothing(tmp_path, mail):
    with Stepped(tmp_path, notify=mail.url, rules={"unreadable": "off"}) as daemon:
        (daemon.runs / "pipe").mkdir()
        os.mkfifo(daemon.runs / "pipe/trainer_state.json")
        (daemon.runs / "loop").symlink_to(daemon.runs)
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.catch_up()
    assert titles(mail) == [NAN]
