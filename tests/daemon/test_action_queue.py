"""Commands and acknowledgements wait in the database."""

import json
import time

from tests.support.daemon import Daemon, Stepped, recorder, titles
from tests.support.runs import save
from tests.support.waiting import wait_for
from watcher.store.records import Acknowledgement
from watcher.store.store import Store

GATED = """
echo "$WATCHER_RUN" >> "$0/begun"
while [ ! -e "$0/go" ] && [ -d "$0" ] && [ $((n += 1)) -lt 600 ]; do sleep 0.2; done
echo still here
echo "$WATCHER_INCIDENT_ID" >> "$0/ended"
"""


def lines(file):
    return file.read_text().splitlines() if file.exists() else []


def gated(folder, *more):
    return {"run": ["sh", "-c", GATED, str(folder), *more], "rules": ["non_finite"]}


def break_runs(daemon, count):
    for n in range(count):
        save(daemon.runs / f"trial-{n}", 200, nan_at=175)
    daemon.wait_for(
        lambda: len(daemon.alerts()) == count and len(lines(daemon.folder / "begun")) == 8
    )


def test_a_clean_restart_loses_no_command_and_repeats_none(tmp_path):
    with Daemon(tmp_path, command=gated(tmp_path, "a-secret-argument")) as daemon:
        break_runs(daemon, 20)
        daemon.stop()
        assert b"a-secret-argument" not in (daemon.state_dir / "state.db").read_bytes()
        (tmp_path / "go").touch()
        daemon.start()
        wait_for(lambda: len(daemon.logged("action")) == len(lines(tmp_path / "ended")) == 20)
        daemon.catch_up()
        with daemon.store() as store:
            assert store.actions(after=0) == []
    assert len(set(lines(tmp_path / "ended"))) == len(lines(tmp_path / "begun")) == 20
    assert len(daemon.alerts()) == 20


def test_after_a_kill_what_waited_is_run_and_what_had_begun_is_reported(tmp_path):
    with Daemon(tmp_path, command=gated(tmp_path)) as daemon:
        break_runs(daemon, 10)
        daemon.kill()
        (tmp_path / "go").touch()
        daemon.start()
        wait_for(lambda: len(daemon.logged("action")) == 10)
        daemon.catch_up()
    assert len(set(lines(tmp_path / "begun"))) == len(lines(tmp_path / "begun")) == 10
    assert sum("action failed" in title for title in daemon.alerts()) == 8


def test_a_waiting_command_that_leaves_the_config_is_not_run(tmp_path):
    with Stepped(tmp_path, command=gated(tmp_path)) as daemon:
        break_runs(daemon, 9)
        daemon.configure()
        daemon.reload()
        (tmp_path / "go").touch()
        daemon.wait_for(lambda: len(daemon.logged("action")) == 9)
    assert len(lines(tmp_path / "begun")) == 8
    assert sum("left the config" in each["outcome"] for each in daemon.logged("action")) == 1


def test_attempts_are_counted_across_restarts_and_end_at_the_limit(tmp_path, mail):
    calls = tmp_path / "calls"
    command = recorder(calls, "non_finite") | {"max_attempts": 2}
    with Stepped(tmp_path, notify=mail.url, command=command) as daemon:
        for step in (200, 300, 400):
            for written, faults in ((step - 50, {}), (step, {"nan_at": step - 25})):
                save(daemon.runs / "gpt", written, **faults)
                daemon.wait_for_step("gpt", written)
            daemon.catch_up()
            daemon.stop()
            daemon.start()
    given = [json.loads(line) for line in lines(calls)]
    assert [(each["step"], each["attempt"]) for each in given] == [(175, 1), (275, 2)]
    assert given[0]["incident_id"] != given[1]["incident_id"]
    assert titles(mail)[-1] == "[critical] gpt: non_finite at step 375"
    assert "used up its" in mail.messages[-1].text


def test_the_daemon_takes_an_acknowledgement_from_another_process(tmp_path):
    with Stepped(tmp_path) as daemon:
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.wait_for_step("gpt", 200)
        with Store(daemon.state_dir, "writer") as store:
            for run in ("/no/such/run", str(daemon.runs / "gpt")):
                request = Acknowledgement(run=run, incident=1, dismiss=False, at=time.time())
                store.add_acknowledgement(request)
            daemon.wait_for(lambda: not store.acknowledgements())
            (entry,) = store.record(request.run).run.ledger.entries
    assert entry.acknowledged
