import glob
import os

import pytest

from tests.support.config import MAIL, SLACK, errors, interface_example, load, set_variables
from watcher.config.errors import ConfigError
from watcher.config.load import settings_for_folders
from watcher.model.incident import Severity
from watcher.settings import Command, Settings, Watch


def test_the_interface_example_loads_as_it_stands(tmp_path, monkeypatch):
    set_variables(monkeypatch)
    settings = load(tmp_path, interface_example())
    plain, pretrain = settings.watch
    assert (plain.path, plain.notify, plain.keep_last_good) == ("/data/runs", None, True)
    assert (pretrain.notify, pretrain.keep_last_good) == (("oncall",), True)
    assert (plain.rules.stall.after, pretrain.rules.stall.after) == (None, 7200)
    assert pretrain.rules.memory_ceiling.limit == 80 * 1024**3
    assert [(d.name, d.min_severity, d.alertmanager) for d in settings.destinations] == [
        ("team", Severity.WARNING, False),
        ("oncall", Severity.CRITICAL, False),
        ("alertmanager", Severity.WARNING, True),
    ]
    assert (settings.http.port, settings.heartbeat.every) == (9477, 300)


def test_only_watch_is_required(tmp_path, monkeypatch):
    monkeypatch.setenv("STATE_DIRECTORY", "/var/lib/a:/var/lib/b")
    file = str(tmp_path / "cfg.yaml")
    expected = Settings(watch=(Watch(path="/runs"),), state_dir="/var/lib/a", config_file=file)
    assert load(tmp_path, "watch: /runs") == expected
    assert load(tmp_path, "watch: /runs\nrules:\nnotify:\nhttp: off\nheartbeat: ~") == expected
    monkeypatch.delenv("STATE_DIRECTORY")
    monkeypatch.setenv("XDG_STATE_HOME", "/xdg")
    assert load(tmp_path, "watch: /runs").state_dir == "/xdg/watcher"


def test_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("SCRATCH", "/scratch")
    settings = load(
        tmp_path, "watch: [a/, ./a, ~, ~/b, ${SCRATCH}/*/c, '/$${X}', 010]\nstate_dir: s"
    )
    assert [watch.path for watch in settings.watch] == [
        f"{tmp_path}/a",
        "/home/me",
        "/home/me/b",
        "/scratch/*/c",
        "/${X}",
        f"{tmp_path}/010",
    ]
    assert settings.state_dir == f"{tmp_path}/s"


def test_brackets_in_a_real_folder_name_are_not_a_glob(tmp_path):
    folder = tmp_path / "exp[1]"
    (folder / "runs").mkdir(parents=True)
    for watch in load(folder, "watch: [runs, 'r[u]*']").watch:
        assert glob.glob(watch.path) == [str(folder / "runs")]


def test_rules_of_a_watch_merge_over_the_top(tmp_path):
    text = """
        rules:
          stall: off
          loss_spike: {sensitivity: high}
          memory_ceiling: {limit: 1GiB, threshold: 80%}
          eval_regression: {patience: 4, metrics: {a: min, b: min}}
        watch:
          - /plain
          - path: /special
            rules:
              stall: {after: 1h}
              loss_spike: off
              memory_ceiling: {threshold: 95%}
              eval_regression: {patience: null, metrics: {b: off}}
    """
    settings = load(tmp_path, text)
    plain, special = (watch.rules for watch in settings.watch)
    assert plain == settings.rules and not plain.stall.enabled
    assert (special.stall.enabled, special.stall.after) == (True, 3600)
    assert (special.loss_spike.enabled, special.loss_spike.sensitivity) == (False, "high")
    assert (special.memory_ceiling.limit, special.memory_ceiling.threshold) == (1024**3, 0.95)
    assert special.eval_regression.metrics == {"a": "min", "b": "off"}
    assert special.eval_regression.patience is None


def test_actions_are_replaced_and_custom_rules_added(tmp_path):
    text = """
        keep_last_good: yes
        stop: true
        command: {run: [bin/requeue, 12, ''], rules: stall}
        custom_rules: {name: kl, when: kl > 1}
        watch:
          - /a
          - {path: /b, keep_last_good: no, stop: off, command: off}
          - path: /c
            custom_rules: [{name: own, when: x > 1}]
            stop: [own, kl]
            command: [{run: scancel, rules: [own], timeout: 5s}]
    """
    a, b, c = load(tmp_path, text).watch
    assert (a.keep_last_good, a.stop) == (True, ("non_finite",))
    assert a.command == (Command(run=(f"{tmp_path}/bin/requeue", "12", ""), rules=("stall",)),)
    assert (b.keep_last_good, b.stop, b.command) == (False, (), ())
    assert [rule.name for rule in c.custom_rules] == ["kl", "own"]
    assert c.stop == ("own", "kl")
    assert c.command == (Command(run=("scancel",), rules=("own",), timeout=5),)


def test_every_error_comes_at_once_and_only_once(tmp_path, monkeypatch):
    monkeypatch.delenv("NOT_SET", raising=False)
    text = """
        watch:
          - path: /a
            notify: [oncal]
          - pth: /b
        scan_intervall: 10s
        notify:
          oncall: ${NOT_SET}
        rules:
          loss_spkie: off
          stall: {after: soon}
        custom_rules:
          - {name: mine, when: "kl >", severity: warn}
        stop: [non_finit, mine]
        stop: true
    """
    expected = [
        ("3", "did you mean `oncall`?"),
        ("4", "did you mean `path`?"),
        ("5", "did you mean `scan_interval`?"),
        ("7", "${NOT_SET}; export it"),
        ("9", "did you mean `loss_spike`?"),
        ("10", "rules.stall.after: `soon` is not valid; write a duration"),
        ("12", "did you mean `warning`?"),
        ("12", "custom_rules.when: "),
        ("13", "did you mean `non_finite`?"),
        ("14", "duplicate key `stop`, first on line 13"),
    ]
    for error, (line, words) in zip(errors(tmp_path, text), expected, strict=True):
        assert error.startswith(f"{line}: ") and words in error


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "`watch` is missing"),
        ("watch: []", "`watch` is missing or empty"),
        ("- /a", "expected `key: value` pairs"),
        ("watch:\n  -\n  - /a", "an entry is empty"),
        ("watch: ''", "is empty"),
        ("watch:\n  /a\n  /b", "start each list entry with `- `"),
        ("watch: \u201c/a\u201d", "curly quotes"),
        ("watch: ~no-such-user/a", "names no user"),
        ("watch: ${A:-/a}", "write a variable as ${NAME}"),
        ('watch: "/a\\0"', "not a usable character"),
        ("watch: [/a, {path: /a, stop: true}]", "listed above with other settings"),
        ("watch: {path: /a, notify: team}", "name it under the top-level `notify`"),
        ("watch: /a\nstall: off", "indent it under `rules`"),
        ("watch: /a\nstop: finished", "not a rule to stop on"),
        ("watch: /a\nrules: {stall: 2h}", "with the keys enabled, after"),
        ("watch: /a\nrules: {eval_regression: {metrics: [wer]}}", "`name: value` pairs"),
        ("watch: /a\ncommand: {run: scancel 12, rules: stall}", "no shell"),
        ("watch: /a\ncommand: {run: [scancel]}", "`rules` is missing"),
        ("watch: /a\ncommand: {run: [x], rules: [stal]}", "did you mean `stall`?"),
        ("watch: /a\ncustom_rules: {name: a}", "`when` is missing"),
        ("watch: /a\ncustom_rules: {name: a b, when: x > 1}", "letters, digits"),
        ("watch: /a\ncustom_rules: {name: loss, when: x > 1}", "is built in"),
        ("watch: /a\ncustom_rules: {name: Stall, when: x > 1}", "is built in"),
        ("custom_rules: &r {name: a, when: x > 1}\nwatch: {path: /a, custom_rules: *r}", "already"),
    ],
)
def test_one_mistake_is_one_error(tmp_path, text, words):
    (error,) = errors(tmp_path, text)
    assert words in error


def test_a_program_may_have_spaces_in_its_name(tmp_path):
    (tmp_path / "my script").touch()
    (watch,) = load(tmp_path, "watch: /a\ncommand: {run: ./my script, rules: stall}").watch
    assert watch.command[0].run == (f"{tmp_path}/my script",)


def test_folders_get_their_own_state_and_names_without_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("STATE_DIRECTORY", "/state")
    monkeypatch.chdir(tmp_path)
    settings = settings_for_folders(["a", "b"], [SLACK, MAIL, SLACK + "2", MAIL])
    assert [watch.path for watch in settings.watch] == [f"{tmp_path}/a", f"{tmp_path}/b"]
    assert [each.name for each in settings.destinations] == ["slack", "mailto", "slack-2"]
    assert os.path.dirname(settings.state_dir) == "/state"
    assert settings_for_folders([f"{tmp_path}/b/", "a"], []).state_dir == settings.state_dir
    assert settings_for_folders(["a", "\udcff"], []).state_dir != settings.state_dir


def test_a_bad_url_on_the_command_line_is_not_repeated():
    with pytest.raises(ConfigError, match=r"^--notify: slak: ") as caught:
        settings_for_folders(["/a"], ["slak://T/B/hunter2"])
    assert "hunter2" not in str(caught.value)


def test_a_custom_rule_cannot_take_any_built_in_name(tmp_path):
    (error,) = errors(tmp_path, "watch: /a\ncustom_rules: [{name: not_learning, when: loss > 9}]")
    assert "is built in; choose another name" in error
