"""Commands that were given no --config."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.daemon import REPOSITORY, WATCHER
from tests.support.runs import save
from tests.support.waiting import wait_for
from watcher.cli.main import main
from watcher.config.locate import find_config
from watcher.config.systemd_unit import shipped_unit


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("CONFIG", "STATE"):
        monkeypatch.setenv(f"XDG_{name}_HOME", str(tmp_path / name.lower()))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(capsys):
    def run(*arguments):
        main(list(arguments))
        return capsys.readouterr()

    return run


def write(path, text="watch: runs\n"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return os.path.abspath(path)


def test_the_config_here_comes_before_that_of_the_user_unit_and_is_named(command):
    config = write('my "$odd" 100% folder/cfg.yaml')
    command("service", "--install", "--config", config)
    assert command("incidents") == ("No incidents\n", f"note: using {config}\n")
    write("watcher.yaml")
    for name in ("status", "validate"):
        assert command(name).err.startswith("note: using ./watcher.yaml\n")


def test_the_shipped_unit_and_an_edit_of_it_are_understood():
    unit, shipped = "config/systemd/user/watcher.service", write("config/watcher/watcher.yaml")
    write(unit, shipped_unit(system=False))
    assert find_config() == shipped
    edited = write("config/other.yaml")
    write(f"{unit}.d/override.conf", "ExecStart=\nExecStart=watcher \\\n --config=%E/other.yaml\n")
    assert find_config() == edited


def test_with_nothing_to_find_it_says_what_to_give(command):
    assert "--config FILE" in command("status").err


def test_status_ack_and_silence_work_beside_and_after_watcher_watch(tmp_path, command):
    save(tmp_path / "one/dead", 200, nan_at=180)
    save(tmp_path / "two/fine", 200)
    quiet = {"cwd": REPOSITORY, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    watchers = [
        subprocess.Popen([*WATCHER, "watch", tmp_path / n], **quiet) for n in ("one", "two")
    ]
    try:
        wait_for(lambda: "1 run needs attention. 2 runs" in command("status").out)
        assert command("ack", "dead").out == "Acknowledged non_finite in dead.\n"
        command("silence", "fine", "--for", "1h")
        watchers[1].terminate()
        watchers[1].wait(60)
        text = command("status").out
        assert "Nothing needs attention" in text
        assert "silenced for" in text
        assert text.count("not watched now") == 1
        assert "acknowledged" in command("incidents").out
        assert command("silence", "--end", "1").out == "Silence 1 has ended.\n"
    finally:
        for each in watchers:
            each.terminate()
            each.wait(60)
    assert "The daemon is not running" in command("status").out


def test_an_incident_that_two_watchers_saw_is_listed_once(tmp_path, command):
    save(tmp_path / "runs/dead", 200, nan_at=180)
    for folder in ("runs", "runs/dead"):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(
            [*WATCHER, "watch", tmp_path / folder], cwd=REPOSITORY, **streams
        ) as p:
            assert any("non_finite" in line for line in p.stdout)
            p.terminate()
    assert "1 incident shown" in command("incidents").out
