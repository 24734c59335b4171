"""What the daemon must live through."""

import os
import random
import resource
import shutil
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.daemon import Daemon, recorder, titles, watcher
from tests.support.runs import save
from tests.support.waiting import wait_for
from watcher.daemon.health import FAILING_WARNING
from watcher.model.codec import pack
from watcher.store.records import Changes
from watcher.store.store import Store

NAN = "[critical] gpt: non_finite at step 175"


def test_thirty_failing_runs_are_all_reported_through_kills_and_an_outage(tmp_path, mail, slack):
    rng = random.Random(0)
    names = [f"trial-{n:02}" for n in range(30)]
    mail.down()
    slack.down()
    with Daemon(tmp_path, notify={"mail": mail.url, "slack": slack.url}) as daemon:
        for first in range(0, 30, 3):
            for name in names[first : first + 3]:
                save(daemon.runs / name, 200, nan_at=175)
            time.sleep(rng.choice([0, 0.005, 0.02, 0.3]))
            daemon.kill()
            daemon.start()
        wait_for(lambda: all(daemon.status(name) for name in names))
        mail.up()
        slack.up()
        daemon.catch_up()
    for server in (mail, slack):
        (digest,) = server.messages
        assert [digest.text.count(f"{name}: non_finite") for name in names] == [1] * 30


def test_a_hanging_destination_delays_no_other(tmp_path, mail, slack):
    slack.hang()
    with Daemon(tmp_path, notify={"slack": slack.url, "mail": mail.url}) as daemon:
        save(daemon.runs / "gpt", 200, nan_at=175)
        wait_for(lambda: mail.messages and slack.held)
        assert not daemon.logged("delivery failed")  # so the hanging attempt has not ended


def test_a_destination_that_keeps_failing_is_reported_through_the_others(tmp_path, mail, slack):
    slack.down()
    with Store(tmp_path / "state") as store:  # an outage that began before this start
        store.mark_failed("slack", "refused", time.time() - FAILING_WARNING)
    save(tmp_path / "runs/gpt", 200, nan_at=175)
    with Daemon(tmp_path, notify={"slack": slack.url, "mail": mail.url}):
        wait_for(lambda: len(mail.messages) == 2)
        slack.up()
        wait_for(lambda: len(mail.messages) == 3)
    assert sorted(each.split()[0] for each in titles(mail)[:2]) == ["[critical]", "[warning]"]
    assert titles(mail)[2].startswith("[resolved]")
    assert any("Messages to slack have failed" in each.text for each in mail.messages)
    assert titles(slack) == [NAN]


def test_a_root_that_appears_later_or_is_a_symlink_is_watched(tmp_path, mail):
    with Daemon(tmp_path, notify=mail.url, watch=["runs", "later"]) as daemon:
        daemon.catch_up()
        save(tmp_path / "elsewhere/gpt", 200, nan_at=175)
        (tmp_path / "later").symlink_to("elsewhere")
        wait_for(lambda: mail.messages)
    assert titles(mail) == [NAN]


def test_a_run_that_two_watched_paths_reach_is_judged_once(tmp_path, mail):
    (tmp_path / "alias").symlink_to("runs")
    with Daemon(tmp_path, notify=mail.url, watch=["runs", "alias"]) as daemon:
        for step in (150, 200, 250):
            save(daemon.runs / "gpt", step, nan_at=175)
            daemon.wait_for_step("gpt", step)
        daemon.catch_up()
    assert titles(mail) == [NAN]


@pytest.mark.parametrize("loss", ["renamed", "deleted", "unreadable"])
def test_a_lost_root_is_one_alert_not_a_stall_for_each_run(tmp_path, mail, loss):
    rules = {"stall": {"after": "6s"}, "unreadable": {"after": "1s"}}
    with Daemon(tmp_path, notify=mail.url, rules=rules) as daemon:
        for name in "abc":
            save(daemon.runs / name, 100)
        daemon.wait_for_step("c", 100)
        if loss == "deleted":
            shutil.rmtree(daemon.runs)
        else:
            daemon.runs.rename(tmp_path / "away")
        if loss == "unreadable":  # permissions do not stop root, but a loop does
            daemon.runs.symlink_to(daemon.runs)
        wait_for(lambda: mail.messages)
        time.sleep(6)
        assert titles(mail) == [f"[critical] {daemon.runs}: unreadable"]
        daemon.runs.unlink(missing_ok=True)
        if loss != "deleted":
            (tmp_path / "away").rename(daemon.runs)
        save(daemon.runs / "gpt", 200, nan_at=175)
        wait_for(lambda: len(mail.messages) >= 3)
    assert set(titles(mail)[1:3]) == {f"[resolved] {daemon.runs}: unreadable", NAN}


def test_under_a_glob_a_deleted_run_is_no_loss_but_losing_them_all_is_one(tmp_path):
    rules = {"unreadable": {"after": "1s"}}
    with Daemon(tmp_path, watch="runs/*", rules=rules) as daemon:
        for name in "abc":
            save(daemon.runs / name, 100)
            daemon.wait_for_step(name, 100)
        shutil.rmtree(daemon.runs / "a")
        wait_for(lambda: daemon.status("a") is None)
        daemon.runs.rename(tmp_path / "away")
        wait_for(daemon.alerts)
        (tmp_path / "away").rename(daemon.runs)
        wait_for(lambda: len(daemon.alerts()) == 2)
    assert daemon.alerts() == [
        f"[critical] {daemon.runs}: unreadable",
        f"[resolved] {daemon.runs}: unreadable",
    ]


DENY = """
import os
def denying(call):
    def guarded(path, *args, **options):
        if "private" in str(path):
            raise PermissionError(13, "Permission denied")
        return call(path, *args, **options)
    return guarded
os.scandir, os.lstat = denying(os.scandir), denying(os.lstat)
"""


def test_a_forbidden_root_and_a_new_forbidden_folder_are_reported(tmp_path):
    for folder in ("private", "runs/private-from-the-start"):
        (tmp_path / folder).mkdir(parents=True)
    rules = {"unreadable": {"after": "2s"}}
    with Daemon(tmp_path, watch=["runs", "private"], rules=rules, prelude=DENY) as daemon:
        wait_for(daemon.alerts)
        (daemon.runs / "private-run").mkdir()
        daemon.catch_up()
    assert daemon.alerts() == [
        f"[warning] {tmp_path}/private: unreadable",
        f"[warning] {daemon.runs}/private-run: unreadable",
    ]


HANG = """
import os, time
stat = os.stat
def hanging(path, *args, **options):
    while str(path).startswith({mount!r}) and os.access({flag!r}, os.F_OK):
        time.sleep(0.05)
    return stat(path, *args, **options)
os.stat = hanging
"""


def test_a_mount_that_hangs_holds_up_no_other_root(tmp_path, mail):
    mount, flag = tmp_path / "nfs", tmp_path / "hang"
    mount.mkdir()
    watch = ["runs", {"path": "nfs", "rules": {"unreadable": {"after": "3s"}}}]
    prelude = HANG.format(mount=str(mount), flag=str(flag))
    with Daemon(tmp_path, notify=mail.url, watch=watch, prelude=prelude) as daemon:
        save(mount / "remote", 100)
        daemon.wait_for_step("remote", 100)
        flag.touch()
        wait_for(lambda: mail.messages)
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.catch_up()
        flag.unlink()
        wait_for(lambda: len(mail.messages) == 3)
        flag.touch()  # and it still stops when told to
    assert titles(mail)[:3] == [
        f"[critical] {mount}: unreadable",
        NAN,
        f"[resolved] {mount}: unreadable",
    ]


def test_events_wake_the_sweep_even_after_the_root_is_replaced(tmp_path, mail):
    root = tmp_path / "disk/runs"
    root.mkdir(parents=True)
    with Daemon(tmp_path, notify=mail.url, watch=str(root), scan_interval="1h") as daemon:
        daemon.catch_up(root)
        root.parent.rename(tmp_path / "old")
        save(root / "first", 100)
        (tmp_path / "old/runs/trainer_state.json").touch()  # wakes the sweep that must renew it
        daemon.wait_for_step("first", 100)
        time.sleep(1)  # for the sweeps that are already due
        daemon.catch_up(root)
        save(root / "gpt", 200, nan_at=175)
        wait_for(lambda: mail.messages)
    assert titles(mail) == [NAN]


def test_with_inotify_exhausted_the_sweep_still_finds_everything(tmp_path, mail):
    prelude = """
from watchdog.observers.inotify_c import InotifyFD
def refuse(*args, **options): raise OSError(28, 'inotify watch limit reached')
InotifyFD.add_callback = refuse
"""
    with Daemon(tmp_path, notify=mail.url, prelude=prelude) as daemon:
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.catch_up()
    assert titles(mail) == [NAN]
    assert len(daemon.logged("no file events; changes show at each sweep")) == 1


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
    flag = tmp_path / "jumped"
    prelude = f"""
import os, time
true = time.time
time.time = lambda: true() + ({hours} * 3600 if os.path.exists({str(flag)!r}) else 0)
"""
    watch = [
        {"path": "runs", "rules": {"stall": {"after": "1h"}}},
        {"path": "runs/hung", "rules": {"stall": {"after": "5s"}}},
    ]
    with Daemon(tmp_path, notify=mail.url, watch=watch, prelude=prelude) as daemon:
        for name in ("fine", "hung"):
            save(daemon.runs / name, 100)
            daemon.wait_for_step(name, 100)
        flag.touch()
        wait_for(lambda: mail.messages)
        save(daemon.runs / "fine", 150)
        daemon.catch_up()
    assert titles(mail) == ["[critical] hung: stall at step 100"]


@pytest.mark.parametrize("running", [False, True])
def test_a_damaged_database_is_set_aside_and_watching_goes_on(tmp_path, mail, running):
    with Daemon(tmp_path, notify=mail.url) as daemon:
        daemon.catch_up()
        if not running:
            daemon.stop()
        with (daemon.state_dir / "state.db").open("r+b") as file:
            file.write(b"not a database" * 999)
        if not running:
            daemon.start()
        wait_for(lambda: mail.messages)
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.catch_up()
    assert "stored state was damaged" in titles(mail)[0]
    assert titles(mail)[1:] == [NAN]
    assert len(list(daemon.state_dir.glob("state.db.damaged-*"))) == 1


def test_a_locked_database_is_waited_out_and_never_replaced(tmp_path, mail):
    mail.down()
    with Daemon(tmp_path, notify=mail.url) as daemon:
        save(daemon.runs / "gpt", 200, nan_at=175)
        wait_for(daemon.alerts)
        with closing(sqlite3.connect(daemon.state_dir / "state.db", isolation_level=None)) as other:
            other.execute("BEGIN EXCLUSIVE")
            time.sleep(12)  # SQLite gives up twice, after five seconds each time
            assert daemon.process.poll() is None
            daemon.kill()
            assert "database is locked" in watcher("--config", daemon.config).stderr
        mail.up()
        daemon.start().catch_up()
    assert titles(mail) == [NAN]


def test_a_failure_to_draw_does_not_cost_the_message(tmp_path, mail):
    prelude = "from watcher.present.views import View; View.close_up = lambda *_: 1 / 0"
    with Daemon(tmp_path, notify=mail.url, prelude=prelude) as daemon:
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
    with Daemon(tmp_path, notify=mail.url) as daemon:
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.catch_up()
        daemon.stop()
        with Store(daemon.state_dir) as store:
            records = store.records()
            for record in records:
                record.run.saved_history = pack(["of another shape"])
            store.commit(Changes(runs=records))
            if other_damage:  # after which every run is stored again, before any is read
                store.database.write([("UPDATE meta SET value = x'c0'", [])])
        daemon.start()
        save(daemon.runs / "gpt", 250, nan_at=175)
        daemon.wait_for_step("gpt", 250)
        daemon.catch_up()
    notices = [f"[warning] {os.uname().nodename}: stored state was damaged"] * other_damage
    assert titles(mail) == [NAN, *notices]


def test_a_rule_that_raises_is_reported_and_the_others_go_on(tmp_path, mail):
    prelude = "from watcher.rules.loss import LossRise; LossRise.judge = lambda *_: 1 / 0"
    with Daemon(tmp_path, notify=mail.url, prelude=prelude) as daemon:
        for step in (150, 200):
            save(daemon.runs / "gpt", step, nan_at=175)
            daemon.wait_for_step("gpt", step)
        daemon.catch_up()
    assert titles(mail) == ["[warning] gpt: internal_error at step 150", NAN]
    assert "ZeroDivisionError" in mail.messages[0].text


BROKEN_ROUTING = """
import os, watcher.engine.ledger as ledger
prune = ledger.Ledger.prune
ledger.Ledger.prune = lambda self: 1 / 0 if os.path.exists({flag!r}) else prune(self)
"""


def test_a_run_that_cannot_be_published_is_reported_once_and_is_unhealthy(tmp_path, mail):
    flag = tmp_path / "broken"
    flag.touch()
    with Daemon(tmp_path, notify=mail.url, prelude=BROKEN_ROUTING.format(flag=str(flag))) as daemon:
        save(daemon.runs / "gpt", 100)
        wait_for(lambda: mail.messages)
        with daemon.store() as store:
            assert "ZeroDivisionError" in store.health().problems[0]
        assert daemon.log_file.read_text().count("Traceback") == 1
        flag.unlink()
        save(daemon.runs / "gpt", 200, nan_at=175)
        wait_for(lambda: len(mail.messages) == 3)
    subject = f"{daemon.runs}/gpt: internal_error"
    assert sorted(titles(mail)) == [NAN, f"[resolved] {subject}", f"[warning] {subject}"]


FAILS_DURING_THE_NEXT_READ = """
import os, threading, time
from watcher.history.history import History
reading, failed, feed, open_ = threading.Event(), threading.Event(), History.feed, os.open
def failing(self, rows, context):
    if not failed.is_set() and any(row.step == 175 for row in rows):
        open({flag!r}, "w").close()
        reading.wait(60)
        failed.set()
        raise ZeroDivisionError
    feed(self, rows, context)
def slow(path, *args, **options):
    if str(path).endswith("checkpoint-250/trainer_state.json") and not reading.is_set():
        reading.set()
        failed.wait(60)
        time.sleep(1)
    return open_(path, *args, **options)
History.feed, os.open = failing, slow
"""


def test_rows_that_could_not_be_judged_are_read_again_despite_a_read_under_way(tmp_path):
    flag = tmp_path / "judging"
    with Daemon(tmp_path, prelude=FAILS_DURING_THE_NEXT_READ.format(flag=str(flag))) as daemon:
        save(daemon.runs / "gpt", 150)
        daemon.wait_for_step("gpt", 150)
        save(daemon.runs / "gpt", 200, spike_at=175)
        wait_for(flag.exists)
        save(daemon.runs / "gpt", 250, spike_at=175)
        wait_for(lambda: any("loss_spike" in title for title in daemon.alerts()))


def test_a_rule_that_raises_about_the_host_is_reported_and_watching_goes_on(tmp_path, mail):
    prelude = """
from watcher.rules.memory_ceiling import MemoryCeiling
judge = MemoryCeiling.judge
MemoryCeiling.judge = lambda self, rows, c: judge(self, rows, c) if rows[0].step else 1 / 0
from watcher.jobs.probes.host import Probes, Readings
from watcher.model.rows import Memory
full = (Memory(pool="host RAM", used=9, capacity=10, accelerator=False),)
Probes.read = lambda *_: Readings(host=full, by_run={}, blind=None)
"""
    with Daemon(tmp_path, notify=mail.url, prelude=prelude) as daemon:
        wait_for(lambda: mail.messages)
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.catch_up()
    assert titles(mail) == [f"[warning] memory on {os.uname().nodename}: internal_error", NAN]


def test_a_fifo_and_a_symlink_loop_hang_nothing(tmp_path, mail):
    with Daemon(tmp_path, notify=mail.url, rules={"unreadable": "off"}) as daemon:
        (daemon.runs / "pipe").mkdir()
        os.mkfifo(daemon.runs / "pipe/trainer_state.json")
        (daemon.runs / "loop").symlink_to(daemon.runs)
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.catch_up()
    assert titles(mail) == [NAN]
