import os
import pwd
import shlex
import subprocess
from argparse import Namespace

import pytest

from tests.support.config import write
from watcher import __version__
from watcher.cli import service
from watcher.config.load import load_config


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(service, "SYSTEM_UNITS", tmp_path / "system")
    for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "STATE_DIRECTORY", "SUDO_UID", "SLACK_URL"):
        monkeypatch.delenv(name, raising=False)


def run(config, system=False, install=False):
    return service.run(Namespace(config=config, system=system, install=install))


def test_printing_writes_nothing_and_says_what_is_left_to_do(tmp_path, capsys):
    config = write(tmp_path, "watch: .\nnotify: ${SLACK_URL}")
    assert run(config) == 0
    unit, advice = capsys.readouterr()
    assert f"Environment=STATE_DIRECTORY={load_config(config, secrets=False).state_dir}\n" in unit
    assert f"EnvironmentFile=-{tmp_path}/cfg.env\n" in unit
    assert f"set SLACK_URL in {tmp_path}/cfg.env" in advice
    assert "systemctl --user enable --now watcher" in advice and "enable-linger" in advice
    assert os.listdir(tmp_path) == ["cfg.yaml"]


def test_the_units_command_runs_this_installation(tmp_path, capsys):
    (tmp_path / "watcher.py").write_text("raise SystemExit('shadowed')")
    config = write(tmp_path, "watch: .")
    run(config)
    (line,) = [x for x in capsys.readouterr().out.splitlines() if x.startswith("ExecStart=")]
    command = shlex.split(line.removeprefix("ExecStart="))
    assert command[-2:] == ["--config", config]
    output = subprocess.check_output([*command[:-2], "--version"], cwd=tmp_path, env={}, text=True)
    assert __version__ in output


def test_install_replaces_only_its_own_unit(tmp_path, capsys):
    config, unit = write(tmp_path, "watch: ."), tmp_path / ".config/systemd/user/watcher.service"
    assert run(config, install=True) == 0
    assert "WantedBy=default.target" in unit.read_text()
    assert run(config, install=True) == 0
    assert "restart watcher" in capsys.readouterr().err
    unit.write_text("mine")
    assert run(config, install=True) == 2
    assert unit.read_text() == "mine"


def test_a_system_unit_gets_a_state_folder_that_the_shell_finds(tmp_path):
    config = write(tmp_path, "watch: .")
    assert run(config, system=True, install=True) == 0
    unit, state_dir = (
        (tmp_path / "system/watcher.service").read_text(),
        load_config(config).state_dir,
    )
    assert f"User={pwd.getpwuid(os.geteuid()).pw_name}\n" in unit
    assert f"ReadWritePaths={state_dir}\n" in unit and os.path.isdir(state_dir)


@pytest.mark.skipif(os.geteuid() != 0, reason="sudo means root")
def test_under_sudo_the_unit_belongs_to_whoever_asked(tmp_path, monkeypatch, capsys):
    account = pwd.getpwnam("nobody")
    monkeypatch.setenv("SUDO_UID", str(account.pw_uid))
    assert run(write(tmp_path, "watch: ~/runs\nstop: true"), system=True) == 0
    unit = capsys.readouterr().out
    assert "User=nobody\n" in unit and f"ReadWritePaths=-{account.pw_dir}/runs\n" in unit
    assert f"STATE_DIRECTORY={account.pw_dir}/.local/state/watcher\n" in unit
