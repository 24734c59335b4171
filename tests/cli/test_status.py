"""`status`, `incidents` and the page, on the state that the real daemon wrote."""

import json
import math
import time

import pytest
from rich.cells import cell_len

from tests.support.daemon import Daemon, Stepped, watcher
from tests.support.runs import save
from tests.support.views import broken, fetch, healthy, incident, run_page, spare_port
from watcher.cli.status_report import print_status
from watcher.model.status import DestinationHealth, Health
from watcher.model.text import duration
from watcher.store.fleet import StoredFleet

BROKEN = "z<b>[red]实验\udcff"


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def output(daemon, *arguments):
    result = watcher(*arguments, "--config", daemon.config)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    port = spare_port()
    daemon = Daemon(
        tmp_path_factory.mktemp("status"),
        http={"listen": f"127.0.0.1:{port}", "token": "key"},
        keep_last_good=False,
    )
    daemon.port = port
    save(daemon.runs / "fine", 200, spike_at=100)
    save(daemon.runs / BROKEN, 150, at=time.time() - 60)
    save(daemon.runs / BROKEN, 200, nan_at=180)
    with daemon, daemon.store() as store:
        daemon.wait_for(lambda: len(store.runs()) == 2 and len(store.incidents(9)) == 2)
        output(daemon, "silence", "fine", "--for", "2h", "--rule", "stall")
        yield daemon


def test_status_shows_the_daemon_the_worst_run_first_and_the_silences(daemon):
    text = output(daemon, "status")
    assert text.startswith("✓ Watching")
    assert text.index("✗ z<b>[red]实验\\xff") < text.index("✓ fine")
    assert "critical non_finite since step 180" in text
    assert "1: stall in fine, for another" in text
    assert "Blind rules" in text


def test_status_as_json(daemon):
    document = strict(output(daemon, "status", "--format", "json"))
    assert list(document) == ["daemon", "runs", "silences"]
    assert document["daemon"]["ok"] is True
    assert [run["run"] for run in document["runs"]] == [
        str(daemon.runs / name) for name in (BROKEN, "fine")
    ]
    assert document["silences"][0]["run_glob"] == "fine"


def test_incidents_gives_the_open_and_the_ended(daemon):
    text = output(daemon, "incidents")
    assert "warning loss_spike steps 100 to" in text
    assert 'resume_from_checkpoint="' in text
    assert text.endswith("2 incidents shown, 1 open\n")
    lines = output(daemon, "incidents", "--format", "json").splitlines()
    assert {strict(line)["rule"] for line in lines} == {"loss_spike", "non_finite"}
    assert output(daemon, "incidents", "--format", "json", "--limit", 1).splitlines() == lines[:1]


def test_the_daemon_serves_the_same_runs(daemon):
    assert fetch(daemon.port, "/healthz").status == 200
    page = fetch(daemon.port, run_page(str(daemon.runs / BROKEN))).body.decode()
    assert "z&lt;b&gt;[red]实验\\xff" in page
    assert page.count(' good">last good checkpoint at 150') == 1
    assert len(strict(fetch(daemon.port, "/api/v1/runs").body)["runs"]) == 2
    assert b'rule="non_finite"' in fetch(daemon.port, "/metrics").body


def test_both_work_before_the_daemon_has_run_and_after_it_has_stopped(tmp_path):
    daemon = Stepped(tmp_path, notify={"team": "${NOT_SET_IN_THIS_SHELL}"})
    assert "No runs found yet" in output(daemon, "status")
    assert output(daemon, "incidents") == "No incidents\n"
    assert not daemon.state_dir.exists()
    daemon.configure()
    save(daemon.runs / "fine", 100)
    with daemon:
        daemon.wait_for_step("fine", 100)
    text = output(daemon, "status")
    assert text.startswith("✗ The daemon is not running")
    assert "1 run: 1 running" in text


def test_the_table_fits_80_columns_stays_aligned_and_cuts_no_name(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    widest = {"step": 12_345_678, "max_steps": 12_345_678, "seconds_left": 86_340.0}
    details = [
        broken("实验", alive_at=0.0),
        healthy("n" * 70, state="stopped early", loss=-math.pi * 1e-100, **widest),
    ]
    failing = DestinationHealth(name="team", waiting=2, failing_since=40.0, error="refused " * 20)
    health = Health(running=True, destinations=[failing], incidents=[incident("/scratch")])
    print_status(
        [("", health)], [detail.status for detail in details], [], now=100.0, everything=True
    )
    text = capsys.readouterr().out
    assert max(map(cell_len, text.splitlines())) <= 80
    assert "n" * 70 in text
    assert "team: failing for 1m, 2 messages waiting: refused" in text
    starts = {
        cell_len(line.partition(word)[0])
        for word in ("STATE", "running  ", "stopped early  ")
        for line in text.splitlines()
        if word in line
    }
    assert len(starts) == 1


def test_the_length_of_a_stall_is_that_of_now(tmp_path):
    with Stepped(tmp_path, rules={"stall": {"after": "1s"}}) as daemon, daemon.store() as store:
        save(daemon.runs / "hung", 100)
        (opened,) = daemon.wait_for(lambda: store.incidents(1))
        fleet = StoredFleet(store)
        daemon.wait_for(lambda: fleet.incidents(1)[0].value > opened.value + 1)
        detail = fleet.detail(opened.run)
        for shown in (fleet.runs()[0].incidents[0], fleet.incidents(1)[0], detail.incidents[0]):
            assert shown.message != opened.message
            assert duration(shown.value) in shown.message


def test_that_watcher_run_has_ended_with_its_job_is_no_trouble(capsys):
    run = healthy("a", state="finished").status
    print_status([("watcher run", Health(running=False))], [run], [], 0, unwatched={run.run})
    text = capsys.readouterr().out
    assert text.startswith("· `watcher run` has ended")
    assert "Nothing needs attention" in text
