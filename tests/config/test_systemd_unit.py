import os
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support.config import REPOSITORY, write
from watcher.config.errors import ConfigError
from watcher.config.load import read_config
from watcher.config.systemd_unit import generated_unit, shipped_unit

needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
SHIPPED = {"watcher.service": True, "watcher-user.service": False}
ODD = 'my "50%h" $HOME \\n é'


def analyze(*arguments, **environment):
    result = subprocess.run(
        ["systemd-analyze", *arguments],
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def generate(folder, text, user):
    path = write(folder, text)
    unit = folder / "watcher.service"
    unit.write_text(generated_unit(path, read_config(path, secrets=False), user=user))
    return unit


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_units_come_from_the_template(name):
    assert (REPOSITORY / "systemd" / name).read_text() == shipped_unit(system=SHIPPED[name])


@needs_systemd
@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_units_verify_where_watcher_is_not_installed(name):
    unit = REPOSITORY / "systemd" / name
    assert analyze("verify", "--recursive-errors=no", unit, PATH="/usr/bin:/bin") == ""


@needs_systemd
def test_system_units_score_3_or_better(tmp_path):
    generated = generate(tmp_path, "watch: /a\nkeep_last_good: true", "me")
    for unit in (REPOSITORY / "systemd/watcher.service", generated):
        assert "Overall exposure" in analyze("security", "--offline=true", "--threshold=30", unit)


@needs_systemd
@pytest.mark.parametrize("user", [None, "me"])
def test_systemd_reads_odd_paths_back_unchanged(tmp_path, monkeypatch, user):
    folder = tmp_path / ODD
    folder.mkdir()
    (folder / "python").symlink_to(sys.executable)
    monkeypatch.setattr(sys, "executable", str(folder / "python"))
    unit = shutil.copy(generate(folder, "watch: a\nstop: true\nstate_dir: s", user), tmp_path)
    dump = analyze("verify", "--recursive-errors=no", unit, SYSTEMD_LOG_LEVEL="debug")
    assert f"Environment: STATE_DIRECTORY={folder}/s\n" in dump
    assert (f"ReadWritePaths: {folder}/s -{tmp_path}/{ODD}/a\n" in dump) == bool(user)
    assert '/my \\"50%h\\" \\$\\$HOME \\\\n é/cfg.yaml"\n' in dump  # $$ is undone at the start


def test_a_reload_fails_before_the_signal_if_the_config_is_refused(tmp_path):
    lines = generate(tmp_path, "watch: /a", None).read_text().splitlines()
    check, hang_up = (line.partition("=")[2] for line in lines if line.startswith("ExecReload="))
    assert "kill -HUP" in hang_up
    assert subprocess.run(shlex.split(check), capture_output=True).returncode == 0
    write(tmp_path, "watch: /a\nnotfy: x")
    assert subprocess.run(shlex.split(check), capture_output=True).returncode == 2


def test_only_folders_that_actions_write_to_are_writable(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch")
    monkeypatch.setenv("SLACK_URL", "slack://T/B/hunter2")
    text = """
        watch:
          - {path: /read, keep_last_good: false}
          - {path: "${SCRATCH}/*/x", keep_last_good: true}
          - {path: /stop, stop: true, keep_last_good: false}
        state_dir: /var/lib/mine
        notify: ${SLACK_URL}
    """
    unit = generate(tmp_path, text, "me").read_text()
    lines = unit.splitlines()
    assert [line for line in lines if line.startswith("ReadWritePaths")] == [
        "ReadWritePaths=-/scratch",
        "ReadWritePaths=-/stop",
    ]
    assert {"User=me", "StateDirectory=mine", "Environment=SCRATCH=/scratch"} <= set(lines)
    assert "hunter2" not in unit


def test_only_a_unit_that_is_not_the_owner_s_may_read_private_weights(tmp_path):
    grant = "AmbientCapabilities=CAP_DAC_READ_SEARCH"
    assert grant in shipped_unit(system=True).splitlines()
    assert grant not in generate(tmp_path, "watch: /a", "me").read_text()


def test_a_path_cannot_add_lines_to_a_unit(tmp_path):
    with pytest.raises(ConfigError, match="a unit cannot name"):
        generate(tmp_path, 'watch: /a\nstate_dir: "/s\\nUser=root"', None)
