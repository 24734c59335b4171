"""The state that each release left behind, and records that no longer decode."""

import json
import os
import shutil
import sqlite3
import tarfile
import time
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from tests.daemon.freeze_release import FOLDER, config
from tests.support.daemon import Stepped, titles
from tests.support.runs import history, save
from watcher.store.records import Changes
from watcher.store.store import Store

FROZEN = Path(__file__).parents[1] / "store"
WAITING = ["[critical] queued: non_finite at step 175", "[warning] spiking: loss_spike at step 175"]


def execute(folder, sql):
    with closing(sqlite3.connect(folder / "state/state.db")) as database, database:
        database.execute(sql)


def thaw(folder, release=1):
    """Unpack it as if it had always been in `folder`. Returns the time at which it was frozen."""

    def moved(value):
        if isinstance(value, dict):
            return {moved(key): moved(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(moved, value))
        return value.replace(str(FOLDER), str(folder)) if isinstance(value, str) else value

    with tarfile.open(FROZEN / f"release_{release}.tar.gz") as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(folder)
    frozen_at = (folder / "state/state.db").stat().st_mtime
    with closing(sqlite3.connect(folder / "state/state.db")) as database, database:
        decode, encode = msgspec.msgpack.decode, msgspec.msgpack.encode
        database.create_function("value", 1, lambda data: encode(moved(decode(data))))
        database.create_function("path", 1, lambda data: os.fsencode(moved(os.fsdecode(data))))
        database.executescript("""
            UPDATE runs SET path = path(path), record = value(record);
            UPDATE statuses SET path = path(path), status = value(status);
            UPDATE incidents SET key = path(key), record = value(record);
            UPDATE outbox SET message = value(message);
            UPDATE meta SET value = value(value);
        """)
        if release > 1:
            database.execute("UPDATE actions SET action = value(action)")
        if release > 2:
            database.execute("UPDATE snapshots SET path = path(path), snapshot = value(snapshot)")
    return frozen_at


def upgraded(folder, mail, after=60, release=1):
    """Today's daemon, whose clock is so many seconds past the freeze. Returns it and that time."""
    now = thaw(folder, release) + after
    daemon = Stepped(folder, **config(mail.url))
    daemon.clock.jump(now - time.time())
    return daemon, now


def test_the_state_of_release_1_opens_whole(tmp_path):
    thaw(tmp_path)
    with Store(tmp_path / "state") as store:
        runs = {record.run.name: record.run for record in store.records()}
        entries = {name: entry for name, run in runs.items() for entry in run.ledger.open_entries()}
        assert sorted(runs) == ["done", "hung", "live", "muted", "queued", "spiking", "told"]
        assert {name: (each.acted_as, "team" in each.told) for name, each in entries.items()} == {
            "told": (["non_finite"], True),
            "muted": (["non_finite"], False),
            "queued": (["non_finite"], True),
            "hung": (["stall"], True),
            "spiking": (["loss_spike"], True),
        }
        assert "exited with status 0" in entries["told"].actions["command 0 for non_finite"]
        assert runs["done"].ledger.finish_told
        assert runs["live"].seen.process.pid == 7
        assert [message.title for _, message in store.waiting("team", 9)] == WAITING
        assert [each.run_glob for each in store.silences(0)] == ["muted"]
        assert (len(store.incidents(99)), len(store.runs())) == (6, 7)
        (lost,) = store.daemon_state().host_subjects.values()
        assert "team" in lost.ledger.open_entries()[0].told
        assert [each.rule for each in store.health().incidents] == ["unreadable"]
        store.drop_damaged_history()
        assert not store.database.losses


@pytest.mark.parametrize(
    "damage",
    [
        None,
        "UPDATE runs SET record = x'c0'",
        "UPDATE meta SET value = x'c0'",
        "UPDATE runs SET record = x'c0'; UPDATE incidents SET record = 7 WHERE id < 3",
    ],
)
def test_an_upgrade_sends_what_was_waiting_and_repeats_nothing(tmp_path, mail, damage):
    daemon, now = upgraded(tmp_path, mail)
    for statement in damage.split(";") if damage else ():
        execute(tmp_path, statement)
    with daemon:
        daemon.catch_up()
        daemon.stop()
        daemon.start().catch_up()
        assert not (tmp_path / "calls").exists()
        save(daemon.runs / "told", 250, nan_at=175, at=now)
        save(daemon.runs / "live", 200, nan_at=175, at=now)
        daemon.wait_for((tmp_path / "calls").exists)
        assert not any("[resolved]" in title for title in daemon.alerts())
        (tmp_path / "lost").mkdir()
        daemon.wait_for(lambda: any("[resolved]" in title for title in titles(mail)))
        daemon.catch_up()
    host = os.uname().nodename
    expected = [
        "[critical] live: non_finite at step 175",
        f"[resolved] {tmp_path}/lost: unreadable",
    ]
    if damage:
        expected.append(f"[warning] {host}: stored state was damaged")
    if not damage or "runs" not in damage:
        expected.append(f"[warning] {host}: commands may not have run")
    assert sorted(daemon.alerts()) == sorted(expected)
    sent = [each["title"] for each in daemon.logged("sent")]
    assert sorted(sent) == sorted(expected + WAITING)
    assert json.loads((tmp_path / "calls").read_text())["run"] == str(daemon.runs / "live")


@pytest.mark.parametrize("release", [1, 2, 3])
def test_the_curves_of_a_release_are_drawn_before_any_file_is_read(tmp_path, release):
    thaw(tmp_path, release)
    with Store(tmp_path / "state") as store:
        run = store.record(str(tmp_path / "runs/done")).run
        (chart, *_) = store.detail(run.path).charts
        assert chart.points == [(row["step"], row["loss"]) for row in history(100)]
        assert not store.database.losses


def test_what_the_probes_measured_under_release_3_is_kept(tmp_path):
    thaw(tmp_path, 3)
    with closing(sqlite3.connect(tmp_path / "state/state.db")) as database:
        records = [data for (data,) in database.execute("SELECT record FROM runs")]
    runs = [msgspec.msgpack.decode(each)["run"] for each in records]
    old = {run["path"]: msgspec.msgpack.decode(run["packed_gauges"]) for run in runs}
    with Store(tmp_path / "state") as store:
        new = {record.run.path: record.run.gauges() for record in store.records()}
    for path, gauges in old.items():
        curves = {name: each["overview"] for name, each in gauges["curves"]["named"].items()}
        kept = new[path].curves.named
        assert {name: list(map(list, each.overview)) for name, each in kept.items()} == curves
        assert msgspec.msgpack.encode(new[path].saves) == msgspec.msgpack.encode(gauges["saves"])
    assert any(each.curves.named for each in new.values())


@pytest.mark.parametrize("release", [2, 3])
def test_an_upgrade_runs_the_command_that_was_waiting_and_no_other(tmp_path, mail, release):
    daemon, _ = upgraded(tmp_path, mail, release=release)
    with daemon:
        daemon.wait_for(lambda: daemon.logged("action"))
        daemon.catch_up()
        daemon.stop()
        daemon.start().catch_up()
        assert [each.acknowledged for each in daemon.status("told").incidents] == [True]
    assert json.loads((tmp_path / "calls").read_text())["run"] == str(daemon.runs / "last")
    assert sum("exited" in each["outcome"] for each in daemon.logged("action")) == 1
    assert [title for title in daemon.alerts() if not title.endswith(": delivery")] == []
    for name in ("queued", "spiking", "last", *(f"busy-{n}" for n in range(7))):
        assert sum(name in each.title + each.text for each in mail.messages) == 1
    assert not any("told" in each.title for each in mail.messages)


def test_a_run_that_was_renamed_during_an_upgrade_is_not_told_again(tmp_path, mail):
    daemon, now = upgraded(tmp_path, mail, release=2)
    with Store(daemon.state_dir) as store:
        record = store.record(str(daemon.runs / "told"))
        record.inode = (daemon.runs / "told").stat().st_ino  # an archive keeps none
        store.commit(Changes(runs=[record]))
    save(daemon.runs / "told", 250, nan_at=175, at=now)
    for step in (150, 200):  # rotated away, so only its rows show that it is the same run
        shutil.rmtree(daemon.runs / f"told/checkpoint-{step}")
    shutil.rmtree(daemon.runs / "told/_watcher-kept")
    (daemon.runs / "told").rename(daemon.runs / "renamed")
    with daemon:
        daemon.wait_for_step("renamed", 250)
        daemon.catch_up()
    assert not daemon.logged("judging failed")
    assert not any("renamed" in title for title in daemon.alerts())
