"""The daemon as systemd and its neighbours see it."""

import json
import os
import signal
import socket
import sqlite3
import subprocess
import time
import urllib.request
from contextlib import closing

from tests.support.alertmanager import Alertmanager
from tests.support.daemon import REPOSITORY, WATCHER, Daemon, Stepped, titles, watcher
from tests.support.loopback import reserve_port
from tests.support.preludes import SQLITE_GAVE_UP, impatient_sqlite
from tests.support.runs import save
from tests.support.servers import HttpRecorder
from tests.support.waiting import wait_for


def test_systemd_hears_ready_the_watchdog_and_stopping(tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "notify"))
        systemd.settimeout(60)
        environment = {"NOTIFY_SOCKET": str(tmp_path / "notify"), "WATCHDOG_USEC": "1000000"}
        with Daemon(tmp_path, environment=environment, scan_interval="1h") as daemon:
            heard = [systemd.recv(999) for _ in range(5)]
            assert heard.pop(2) == b"STATUS=Watching 0 runs in progress."
            assert heard == [b"READY=1", *[b"WATCHDOG=1"] * 3]
            daemon.config.write_text("watch: runs\nnotfy: x\n")
            daemon.process.send_signal(signal.SIGHUP)
            wait_for(lambda: systemd.recv(999).startswith(b"STATUS=Reload refused"))
            daemon.process.terminate()
            wait_for(lambda: systemd.recv(99) == b"STOPPING=1")
            assert daemon.process.wait(60) == 0


def test_a_reload_applies_new_rules_repeats_nothing_and_survives_a_bad_config(tmp_path, mail):
    with Daemon(tmp_path, notify=mail.url) as daemon:
        save(daemon.runs / "gpt", 400, spike_at=175)
        daemon.catch_up()
        daemon.config.write_text("watch: runs\nnotfy: x\n")
        assert "watcher.yaml:2" in daemon.reload()["problems"][0]
        save(daemon.runs / "dead", 200, nan_at=175)
        daemon.catch_up()
        rule = {"name": "late", "when": "step > 390"}
        daemon.configure(notify=mail.url, custom_rules=[rule], rules={"non_finite": "off"})
        assert daemon.reload()["event"] == "reloaded"
        daemon.catch_up()
    assert sorted(titles(mail)) == [
        "[already resolved] gpt: loss_spike at step 175",
        "[critical] dead: non_finite at step 175",
        "[resolved] dead: non_finite",
        "[warning] gpt: late at step 395",
    ]


def test_the_journal_gets_each_line_with_its_priority(tmp_path):
    def lines():
        return daemon.log_file.read_text().splitlines()

    daemon = Daemon(tmp_path)
    save(daemon.runs / "gpt", 200, nan_at=175)
    with daemon.log_file.open("a") as journal:
        status = os.fstat(journal.fileno())
        environment = os.environ | {"JOURNAL_STREAM": f"{status.st_dev}:{status.st_ino}"}
        command = [*WATCHER, "--config", daemon.config]
        with subprocess.Popen(command, cwd=REPOSITORY, env=environment, stderr=journal) as process:
            try:
                wait_for(lambda: any("non_finite at" in line for line in lines()))
                daemon.config.write_text("watch: runs\nnotfy: x\n")
                process.send_signal(signal.SIGHUP)
                wait_for(lambda: "reload failed" in lines()[-1])
            finally:
                process.terminate()
    priority = {json.loads(line[3:])["event"]: line[:3] for line in lines()}
    assert priority["started"] == "<6>"
    assert priority["[critical] gpt: non_finite at step 175"] == "<4>"
    assert priority["reload failed; keeping the old config"] == "<3>"


def test_hangups_that_come_while_the_loop_is_held_up_are_one_reload(tmp_path):
    with Daemon(tmp_path, prelude=impatient_sqlite) as daemon:
        with closing(sqlite3.connect(daemon.state_dir / "state.db", isolation_level=None)) as other:
            other.execute("BEGIN EXCLUSIVE")
            wait_for(lambda: daemon.logged(SQLITE_GAVE_UP))
            for _ in range(20):
                daemon.process.send_signal(signal.SIGHUP)
                time.sleep(0.01)  # or the kernel would merge them
        wait_for(lambda: daemon.logged("reloaded"))
        daemon.catch_up()
    assert 1 <= len(daemon.logged("reloaded")) <= 2


def test_a_second_daemon_on_the_same_state_is_refused(tmp_path):
    with Daemon(tmp_path) as daemon:
        second = watcher("--config", daemon.config)
    assert second.returncode == 2
    assert f"another watcher (pid {daemon.process.pid}" in second.stderr


def test_a_port_in_use_is_a_clear_error(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        daemon = Daemon(tmp_path, http={"listen": f"127.0.0.1:{taken.getsockname()[1]}"})
        result = watcher("--config", daemon.config)
    assert result.returncode == 2
    assert "cannot listen" in result.stderr


def test_the_page_shows_the_running_daemon(tmp_path):
    with reserve_port() as holder:
        address = f"127.0.0.1:{holder.getsockname()[1]}"
    with Stepped(tmp_path, http={"listen": address}) as daemon:
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.wait_for_step("gpt", 200)
        token = (tmp_path / "state/page_token").read_text().strip()
        with urllib.request.urlopen(
            f"http://{address}/api/v1/runs?token={token}", timeout=60
        ) as response:
            (run,) = json.load(response)["runs"]
    assert run["incidents"][0]["rule"] == "non_finite"


def test_without_http_no_web_or_picture_library_is_loaded(tmp_path):
    with Daemon(tmp_path, environment={"PYTHONPROFILEIMPORTTIME": "1"}) as daemon:
        daemon.catch_up()
    loaded = {line.split("|")[-1].strip() for line in daemon.log_file.read_text().splitlines()}
    assert "watchdog" in loaded
    assert not loaded & {"flask", "waitress", "prometheus_client", "jinja2", "PIL"}


def test_secrets_reach_neither_the_log_nor_the_state(tmp_path, slack):
    slack.down()
    secret = slack.url.rsplit("/", 1)[-1]
    with Daemon(tmp_path, notify={"team": "${HOOK}"}, environment={"HOOK": slack.url}) as daemon:
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.wait_for(lambda: daemon.logged("delivery failed"))
    for file in (daemon.log_file, *daemon.state_dir.iterdir()):
        assert secret.encode() not in file.read_bytes()


def test_the_heartbeat_stops_while_a_root_is_lost(tmp_path):
    def health():
        with daemon.store() as store:
            return store.health()

    with HttpRecorder() as switch:
        heartbeat = {"url": switch.url, "every": "0.2s"}
        with Stepped(tmp_path, heartbeat=heartbeat) as daemon:
            daemon.wait_for(lambda: switch.requests)
            daemon.runs.rmdir()
            daemon.look()
            daemon.advance(60)
            daemon.wait_for(lambda: health().problems)
            pings = len(switch.requests)
            time.sleep(1)  # five more would be due
            assert len(switch.requests) <= pings + 1  # one may have been on its way
            daemon.runs.mkdir()
            daemon.wait_for(lambda: len(switch.requests) > pings + 1)


def test_two_daemons_on_one_folder_give_one_notification_and_one_recovery(tmp_path):
    with Alertmanager(tmp_path / "alertmanager") as manager:
        runs = tmp_path / "a/runs"
        config = {"alertmanager": [manager.url], "watch": str(runs)}
        with Stepped(tmp_path / "a", **config) as one, Stepped(tmp_path / "b", **config) as two:
            save(runs / "gpt", 250, nan_at=175)
            for daemon in (one, two):
                daemon.catch_up()
            wait_for(lambda: manager.notifications)
            save(runs / "gpt", 200)
            for daemon in (one, two):
                daemon.catch_up()
            wait_for(lambda: len(manager.notifications) >= 2 and not manager.active())
        assert [each["status"] for each in manager.notifications] == ["firing", "resolved"]
        (alert,) = manager.notifications[1]["alerts"]
        assert alert["startsAt"] < alert["endsAt"]


def test_watch_needs_no_config_and_shows_alerts_in_the_terminal(tmp_path, mail, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    save(tmp_path / "runs/gpt", 200, nan_at=175)
    command = [*WATCHER, "watch", str(tmp_path / "runs"), "--notify", mail.url]
    with subprocess.Popen(command, cwd=REPOSITORY, stdout=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: mail.messages)
        finally:
            process.terminate()
        assert "[critical] gpt: non_finite at step 175" in process.stdout.read()
    assert process.returncode == 0
