import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.outbox import alert
from watcher.model.action import Release
from watcher.model.status import IncidentRecord
from watcher.store import lock
from watcher.store import store as store_module
from watcher.store.database import VERSION
from watcher.store.errors import StateError
from watcher.store.records import Changes
from watcher.store.store import Store

FORMAT_1 = Path(__file__).with_name("state_format_1.db")


def test_format_1_opens_whole(tmp_path):
    shutil.copy(FORMAT_1, tmp_path / "state.db")
    with Store(tmp_path) as store:
        (record,) = store.records()
        (entry,) = record.run.ledger.entries
        ((_, message),) = store.waiting("team", 9)
        assert not store.database.losses
        assert (record.run.path, entry.incident.step) == ("/data/runs/gpt", 175)
        assert "team" in entry.told
        assert message.title == "[critical] gpt: non_finite at step 175"
        assert [each.run_glob for each in store.silences(0)] == ["sweep/*"]
        assert [each.rule for each in store.incidents(9)] == ["non_finite"]
        assert [each.step for each in store.runs()] == [200]
        assert len(store.detail("/data/runs/gpt").charts[0].points) == 40
        assert list(store.daemon_state().watching_since) == ["/data/runs"]
        assert [each.waiting for each in store.health().destinations] == [1]


def test_the_daemon_migrates_format_1_and_a_reader_leaves_it_alone(tmp_path):
    shutil.copy(FORMAT_1, tmp_path / "state.db")
    with Store(tmp_path, "reader") as reader:
        assert len(reader.runs()) == 1
    assert (tmp_path / "state.db").read_bytes() == FORMAT_1.read_bytes()
    action = Release(run="/gpt", watch="/", name="keep_last_good")
    with Store(tmp_path) as store:
        store.commit(Changes(actions=[action]))
        assert store.database.query("PRAGMA user_version") == [(VERSION,)]
    with Store(tmp_path) as store:
        assert [each[1:] for each in store.actions(after=0)] == [(action, False)]
        assert (len(store.waiting("team", 9)), store.acknowledgements()) == (1, [])


def test_a_newer_format_is_refused_and_left_as_it_is(tmp_path):
    with closing(sqlite3.connect(tmp_path / "state.db")) as database:
        database.execute("PRAGMA user_version = 99")
    before = (tmp_path / "state.db").read_bytes()
    with pytest.raises(StateError, match="from a newer watcher"):
        Store(tmp_path)
    assert (tmp_path / "state.db").read_bytes() == before


def test_a_reader_creates_nothing_and_knows_whether_the_daemon_runs(tmp_path):
    with Store(tmp_path / "state", "reader") as reader:
        assert (reader.runs(), reader.health().running) == ([], False)
        assert not (tmp_path / "state").exists()
        with Store(tmp_path / "state"):
            assert reader.health().running


def test_a_reader_leaves_a_damaged_database_to_the_daemon(tmp_path):
    (tmp_path / "state.db").write_bytes(b"not a database" * 99)
    with pytest.raises(StateError, match=r"state\.db"):
        Store(tmp_path, "reader")
    assert not list(tmp_path.glob("*.damaged-*"))


def test_mail_and_silences_are_salvaged_from_a_damaged_database(tmp_path):
    with Store(tmp_path) as store:
        store.commit(Changes(messages=[("team", alert())]))
        store.add_silence("gpt", None, until=9)
        ((page,),) = store.database.query("SELECT rootpage FROM sqlite_master WHERE name = 'runs'")
        ((size,),) = store.database.query("PRAGMA page_size")
    with (tmp_path / "state.db").open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)
    with Store(tmp_path) as store:
        assert "set aside" in store.database.losses[0]
        assert (len(store.waiting("team", 9)), len(store.silences(0))) == (1, 1)


def test_damage_under_pages_that_are_cached_is_noticed(tmp_path):
    with Store(tmp_path) as store:
        store.commit(Changes(messages=[("team", alert())]))
        with (tmp_path / "state.db").open("r+b") as file:  # as if cut short during a commit
            file.truncate(4096)
            file.truncate(65536)
        store.guard()
        assert len(store.waiting("team", 9)) == 1
        assert "set aside" in store.database.losses[0]


def test_tidying_bounds_the_history_but_keeps_mail_for_an_outage_of_any_length(tmp_path):
    fields = dict.fromkeys(("end_step", "metric", "value", "last_good_checkpoint"))
    incidents = {
        str(n): IncidentRecord(
            run="/gpt", rule="stall", severity=alert().severity, step=n, message="", **fields
        )
        for n in range(store_module.INCIDENTS_KEPT + 5)
    }
    with Store(tmp_path) as store:
        store.commit(Changes(incidents=incidents, messages=[("team", alert()), ("gone", alert())]))
        store.tidy(["team"], now=4e9)
        assert store.incidents(99_999)[-1].step == 5
        assert [len(store.waiting(name, 9)) for name in ("team", "gone")] == [1, 0]


@pytest.mark.parametrize("before", ["nothing", "a database that all could read"])
def test_only_its_owner_can_read_the_database(tmp_path, before):
    tmp_path.chmod(0o755)
    file = tmp_path / "state.db"
    if before != "nothing":
        shutil.copy(FORMAT_1, file)
        file.chmod(0o644)
    with Store(tmp_path) as store:
        assert file.stat().st_mode & 0o777 == 0o600
        file.unlink()
        store.guard()
        assert file.stat().st_mode & 0o777 == 0o600


def test_a_database_is_not_migrated_under_an_older_daemon(tmp_path):
    shutil.copy(FORMAT_1, tmp_path / "state.db")
    held = lock.acquire(str(tmp_path))
    with pytest.raises(StateError, match="restart the daemon"):
        Store(tmp_path, "writer")
    with Store(tmp_path, "reader") as reader:
        assert [each.step for each in reader.runs()] == [200]
    assert (tmp_path / "state.db").read_bytes() == FORMAT_1.read_bytes()
    os.close(held)
    with Store(tmp_path, "writer") as writer:
        assert writer.database.query("PRAGMA user_version") == [(VERSION,)]


@pytest.mark.parametrize("loss", ["DELETE FROM snapshots", "UPDATE snapshots SET snapshot = x'c0'"])
def test_a_lost_snapshot_is_no_damage_and_loses_no_incident(tmp_path, loss):
    shutil.copy(FORMAT_1, tmp_path / "state.db")
    with Store(tmp_path) as store:
        store.database.write([(loss, [])])
        (record,) = store.records()
        assert not store.database.losses
        assert record.run.seen.step == 200
        assert [each.rule for each in store.detail(record.run.path).incidents] == ["non_finite"]
