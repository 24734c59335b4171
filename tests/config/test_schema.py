"""The JSON Schema, the example config and the reference all follow from the config's types."""

import json
import re

import pytest
import yaml
from jsonschema import Draft7Validator
from msgspec import inspect

from tests.support.config import (
    MAIL,
    REPOSITORY,
    errors,
    full_example,
    interface_example,
    load,
    set_variables,
    yaml_blocks,
)
from watcher.cli import validate
from watcher.config.convert import alternatives
from watcher.config.schema import json_schema
from watcher.config.shape import ConfigFile
from watcher.rules.catalog import BY_NAME

EXAMPLE = (REPOSITORY / "config.example.yaml").read_text()


def accepts(text):
    return Draft7Validator(json_schema()).is_valid(yaml.safe_load(text))


def keys(kind):
    for each in alternatives(kind)[0]:
        for field in getattr(each, "fields", ()):
            yield field.name
            yield from keys(field.type)
        if inner := getattr(each, "item_type", None):
            yield from keys(inner)


KEYS = set(keys(inspect.type_info(ConfigFile)))


def test_the_committed_schema_is_current(capsys):
    assert validate.schema(None) == 0
    printed = capsys.readouterr().out
    Draft7Validator.check_schema(json.loads(printed))
    committed = (REPOSITORY / "config.schema.json").read_text()
    assert printed == committed, "run: watcher schema > config.schema.json"


def test_the_example_as_it_stands_holds_the_defaults(tmp_path):
    assert load(tmp_path, EXAMPLE) == load(tmp_path, "watch: ~/runs")
    assert accepts(EXAMPLE)


def test_the_commented_examples_work_together(tmp_path, monkeypatch):
    set_variables(monkeypatch)
    (tmp_path / "secrets").mkdir()
    (tmp_path / "secrets/archive").write_text(MAIL)
    settings = load(tmp_path, full_example())
    assert (len(settings.watch), len(settings.destinations)) == (2, 4)
    assert accepts(full_example())


def test_the_example_and_the_reference_name_every_key():
    reference = (REPOSITORY / "docs/configuration.md").read_text()
    assert {"token_file", "patience", "timeout"} <= KEYS
    assert {key for key in KEYS if not re.search(rf"\b{key}:", EXAMPLE)} == set()
    assert {key for key in KEYS - BY_NAME.keys() if f"`{key}`" not in reference} == set()


@pytest.mark.parametrize("page", ["configuration.md", "deployment.md"])
def test_the_configs_in_the_docs_load(tmp_path, page):
    blocks = yaml_blocks(REPOSITORY / "docs" / page)
    assert blocks
    for block in blocks:
        text = block if re.search("(?m)^watch:", block) else f"{block}watch: /a"
        assert load(tmp_path, text, secrets=False).watch and accepts(text)


def test_the_schema_accepts_the_interface_example():
    assert accepts(interface_example())


@pytest.mark.parametrize(
    "text",
    [
        "scan_interval: 1 hour 30 min",
        "remind_after: off",
        "http: 9477",
        "stop: stall",
        "notify: [slack://T/B/X]",
        "rules: {stall: 'Off', memory_ceiling: {limit: 80 GB, threshold: 90%}}",
        "rules: {eval_regression: {tolerance: 1e-4}}",
        "custom_rules: {name: a, when: x > 1, severity: Warning}",
        "x-anything: [1]",
    ],
)
def test_schema_and_loader_both_accept(tmp_path, text):
    text = f"watch: /a\n{text}"
    assert accepts(text) and load(tmp_path, text, secrets=False).watch


@pytest.mark.parametrize(
    "text",
    [
        "stop: true",
        "watch: []",
        "watch: [{notify: []}]",
        "watch: /a\nscan_intervall: 1",
        "watch: /a\nscan_interval: soon",
        "watch: /a\nscan_interval: 0",
        "watch: /a\nrules: {loss_spkie: off}",
        "watch: /a\nrules: {memory_ceiling: {threshold: 90}}",
        "watch: /a\nnotify: {a: {url: x, min_severity: loud}}",
        "watch: /a\ncustom_rules: [{name: a}]",
        "watch: /a\ncommand: scancel",
    ],
)
def test_schema_and_loader_both_refuse(tmp_path, text):
    assert not accepts(text) and errors(tmp_path, text, secrets=False)
