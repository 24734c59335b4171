import os
from argparse import Namespace

import pytest

from tests.support.config import MAIL, SLACK, set_variables
from watcher.cli import init
from watcher.config.errors import ConfigError
from watcher.config.load import load_config


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(folders=("runs",), notify=None, config="watcher.yaml"):
    return init.run(Namespace(folders=list(folders), config=config, notify=notify))


def test_urls_go_into_private_files(tmp_path, capsys):
    assert run(notify=[SLACK, MAIL], config="etc/watcher.yaml") == 0
    settings = load_config("etc/watcher.yaml")
    assert [each.url.reveal() for each in settings.destinations] == [SLACK, MAIL]
    assert settings.watch[0].path == f"{tmp_path}/runs"
    assert (tmp_path / "etc/watcher.secrets/slack").stat().st_mode & 0o777 == 0o600
    out = capsys.readouterr().out
    assert "watcher test-notify --config etc/watcher.yaml" in out
    assert "hunter2" not in out + (tmp_path / "etc/watcher.yaml").read_text()


def test_without_a_url_the_file_shows_a_working_way_to_add_one(tmp_path, monkeypatch):
    assert run() == 0
    assert load_config("watcher.yaml").destinations == ()
    config = tmp_path / "watcher.yaml"
    config.write_text(config.read_text().replace("# notify", "notify").replace("#   ", "  "))
    (tmp_path / "mail.url").write_text(MAIL)
    set_variables(monkeypatch)
    assert len(load_config("watcher.yaml").destinations) == 2


def test_any_folder_name_survives(tmp_path):
    names = ['a: "b" #c', "${HOME}", "$${x}", "実験\n\\", os.fsdecode(b"\xff"), "sweep-*"]
    assert run(names) == 0
    paths = [watch.path for watch in load_config("watcher.yaml").watch]
    assert paths == [f"{tmp_path}/{name}" for name in names]


@pytest.mark.parametrize("name", ["watcher.yaml", "watcher.secrets"])
def test_nothing_is_overwritten_or_left_half_done(tmp_path, capsys, name):
    (tmp_path / name).write_text("mine")
    assert run(notify=[SLACK]) == 2
    assert f"{name} already exists" in capsys.readouterr().err
    assert os.listdir() == [name] and (tmp_path / name).read_text() == "mine"


def test_a_bad_url_writes_nothing():
    with pytest.raises(ConfigError):
        run(notify=["slak://x"])
    assert os.listdir() == []
