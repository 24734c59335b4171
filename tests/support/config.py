"""Writes a config file and loads it."""

import re
from pathlib import Path
from textwrap import dedent

import pytest

from watcher.config.errors import ConfigError
from watcher.config.load import load_config

REPOSITORY = Path(__file__).resolve().parents[2]
SLACK = "https://hooks.slack.com/services/T000/B000/hunter2hunter2"
MAIL = "mailto://127.0.0.1:2525?from=watcher@example.test&to=team@example.test"
VARIABLES = {
    "SLACK_URL": SLACK,
    "MAIL_URL": MAIL,
    "PING_URL": "http://127.0.0.1:1/hunter2",
    "HTTP_TOKEN": "hunter2",
}


def write(folder, text):
    path = folder / "cfg.yaml"
    path.write_bytes(text if isinstance(text, bytes) else dedent(text).lstrip("\n").encode())
    return str(path)


def load(folder, text, **options):
    return load_config(write(folder, text), **options)


def errors(folder, text, **options):
    """Each error as `line: text`."""
    path = write(folder, text)
    with pytest.raises(ConfigError) as caught:
        load_config(path, **options)
    lines = str(caught.value).splitlines()
    assert all(re.match(rf"{re.escape(path)}:\d+: ", line) for line in lines), lines
    return [line.removeprefix(f"{path}:") for line in lines]


def set_variables(monkeypatch):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)


def yaml_blocks(markdown):
    return re.findall(r"```yaml\n(.*?)```", markdown.read_text(), re.DOTALL)


def interface_example():
    path = REPOSITORY.parent / "shared/INTERFACE.md"
    if not path.exists():
        pytest.skip("needs ../shared")
    return yaml_blocks(path)[0]


def full_example():
    """config.example.yaml with every commented example in force."""
    return re.sub(r"(?m)^( *)#: ", r"\1", (REPOSITORY / "config.example.yaml").read_text())
