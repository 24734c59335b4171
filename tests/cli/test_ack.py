"""`watcher ack`, with the real daemon."""

import json
import time

import pytest

from tests.daemon.test_upgrade import thaw
from tests.support.daemon import Stepped, watcher
from tests.support.runs import history, save
from tests.support.views import fetch, run_page, spare_port
from watcher.cli.main import main


@pytest.fixture
def command(capsys):
    def run(daemon, *arguments, code=0):
        assert main([*map(str, arguments), "--config", str(daemon.config)]) == code
        printed = capsys.readouterr()
        return printed.out + printed.err

    return run


def incidents(daemon, name):
    status = daemon.status(name)
    return status.incidents if status else []


def test_an_ack_ends_reminders_and_shows_on_the_row(tmp_path, command):
    port = spare_port()
    with Stepped(
        tmp_path, remind_after="1s", http={"listen": f"127.0.0.1:{port}", "token": "key"}
    ) as daemon:
        for name in ("a[1]", "a1"):
            save(daemon.runs / name, 200, nan_at=180)
        daemon.wait_for(lambda: incidents(daemon, "a[1]") and incidents(daemon, "a1"))
        page = fetch(port, run_page(str(daemon.runs / "a1"))).body.decode()
        assert f"watcher ack {daemon.runs}/a1 --config {daemon.config}" in page
        assert command(daemon, "ack", daemon.runs / "a[1]") == "Acknowledged non_finite in a[1].\n"
        command(daemon, "silence", "a1", "--for", "2h", "--rule", "stall")
        daemon.wait_for(lambda: incidents(daemon, "a[1]")[0].acknowledged)
        for text in (command(daemon, "status"), fetch(port, "/").body.decode()):
            assert "1 run needs attention" in text
            assert text.index("stall silenced for") < text.rindex("acknowledged")
        with daemon.store() as store:
            assert [each.acknowledged for each in store.incidents(9)].count(True) == 1


def test_an_acknowledged_run_comes_back_when_it_gets_worse(tmp_path, command):
    with Stepped(tmp_path) as daemon:
        save(daemon.runs / "a", 200, spike_at=200)
        daemon.wait_for(lambda: incidents(daemon, "a"))
        command(daemon, "ack", "*")
        assert "Nothing needs attention" in command(daemon, "status")
        save(daemon.runs / "a", 300, spike_at=200, nan_at=280)
        daemon.wait_for_step("a", 300)
        assert "1 run needs attention" in command(daemon, "status")


def test_a_false_alarm_frees_its_checkpoints_even_while_the_daemon_is_down(tmp_path, command):
    daemon = Stepped(tmp_path, keep_last_good=False)
    run = daemon.runs / "a"
    rows = [{**row, "loss": 0.0} if row["step"] > 150 else row for row in history(300)]
    for step in (100, 200, 300):
        save(run, step, rows=rows[: step // 5], at=time.time() - 400 + step)
    with daemon:
        daemon.wait_for(lambda: incidents(daemon, "a"))

    def answers():
        (status,) = json.loads(command(daemon, "status", "--format", "json"))["runs"]
        printed = watcher("last-good", run, "--config", daemon.config).stdout.strip()
        return {status["last_good_checkpoint"], printed}

    assert answers() == {f"{run}/checkpoint-100"}
    assert f"{run}/checkpoint-300" in command(daemon, "ack", "a", "--dismiss")
    assert answers() == {f"{run}/checkpoint-300"}
    assert "false alarm" in command(daemon, "incidents")
    command(daemon, "rollback", run, "--force")
    assert (run / "checkpoint-300").is_dir()
    assert watcher("last-good", run, cwd=tmp_path).stdout == f"{run}/checkpoint-300\n"

    with daemon:
        daemon.wait_for(lambda: incidents(daemon, "a")[0].dismissed)
    assert answers() == {f"{run}/checkpoint-300"}
    assert "Still dismissed" in command(daemon, "ack", "a")
    command(daemon, "ack", "a", "--rule", "non_finite")
    assert answers() == {f"{run}/checkpoint-100"}


def test_an_incident_of_a_watched_path_can_be_acknowledged(tmp_path, command):
    with (
        Stepped(tmp_path, rules={"unreadable": {"after": "1s"}}) as daemon,
        daemon.store() as store,
    ):
        save(daemon.runs / "a", 100)
        daemon.catch_up()
        daemon.runs.rename(tmp_path / "elsewhere")
        daemon.wait_for(lambda: store.health().incidents)
        assert "Acknowledged unreadable" in command(daemon, "ack", daemon.runs)
        daemon.wait_for(lambda: store.health().incidents[0].acknowledged)


def test_a_mistyped_run_or_rule_is_an_error_and_a_healthy_run_is_not(tmp_path, command):
    with Stepped(tmp_path) as daemon:
        save(daemon.runs / "fine", 100)
        daemon.wait_for_step("fine", 100)
    assert "no run matches fien" in command(daemon, "ack", "fien", code=2)
    assert "there is no rule stal" in command(daemon, "ack", "fine", "--rule", "stal", code=2)
    assert command(daemon, "ack", "fine") == "No open incident in fine.\n"


def test_status_and_ack_work_on_the_state_of_release_1(tmp_path, command):
    thaw(tmp_path)
    daemon = Stepped(tmp_path)
    runs = json.loads(command(daemon, "status", "--format", "json"))["runs"]
    dead = next(run for run in runs if run["name"] == "told")
    assert dead["last_good_checkpoint"] == dead["incidents"][0]["last_good_checkpoint"] is not None
    assert "Acknowledged non_finite in told." in command(daemon, "ack", "told")
    assert "acknowledged" in command(daemon, "status")
