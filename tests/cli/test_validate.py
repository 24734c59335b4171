from argparse import Namespace

import pytest

from tests.support.config import SLACK, write
from watcher.cli import validate
from watcher.config.errors import ConfigError


def test_a_good_config_is_summed_up_without_its_secrets(tmp_path, capsys):
    assert validate.run(Namespace(config=write(tmp_path, f"watch: .\nnotify: {SLACK}"))) == 0
    out, err = capsys.readouterr()
    assert "is valid" in out and "slack" in out and "hunter2" not in out
    assert err == ""


def test_notes_on_what_may_not_be_meant(tmp_path, capsys):
    config = write(tmp_path, "watch: later/*\ncommand: {run: ./absent, rules: stall}")
    assert validate.run(Namespace(config=config)) == 0
    root, command, destination = capsys.readouterr().err.splitlines()
    assert f"{tmp_path}/later/* does not exist yet" in root
    assert "absent is not found" in command
    assert "no destination" in destination


def test_urls_are_checked(tmp_path):
    with pytest.raises(ConfigError, match=r"cfg\.yaml:2: notify\.team: "):
        validate.run(Namespace(config=write(tmp_path, "watch: .\nnotify: {team: slak://x}")))
