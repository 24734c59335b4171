import os

import pytest

from tests.support.config import MAIL, SLACK, VARIABLES, errors, load, set_variables


@pytest.mark.parametrize(
    ("notify", "names"),
    [
        (SLACK, ["slack"]),
        ("${SLACK_URL}", ["slack_url"]),
        (
            f"['{MAIL}', {SLACK}, {SLACK}2, ${{MAIL_URL}}]",
            ["mailto", "slack", "slack-2", "mail_url"],
        ),
        ("{url: ${SLACK_URL}, min_severity: Critical}", ["slack_url"]),
        ("{on: ${SLACK_URL}, b: {url: ${MAIL_URL}}}", ["on", "b"]),
    ],
)
def test_names_are_the_same_without_the_secrets(tmp_path, monkeypatch, notify, names):
    text = f"watch: /a\nnotify: {notify}"
    set_variables(monkeypatch)
    assert [each.name for each in load(tmp_path, text).destinations] == names
    for name in VARIABLES:
        monkeypatch.delenv(name)
    assert [each.name for each in load(tmp_path, text, secrets=False).destinations] == names


def test_a_watch_names_an_alertmanager_cluster_as_one(tmp_path):
    text = """
        watch: {path: /a, notify: alertmanager}
        alertmanager: [http://u:hunter2@127.0.0.1:1, {url: http://127.0.0.1:2, min_severity: info}]
    """
    settings = load(tmp_path, text)
    assert settings.watch[0].notify == ("alertmanager", "alertmanager-2")
    assert [each.alertmanager for each in settings.destinations] == [True, True]
    assert "hunter2" not in repr(settings)


FROM_FILES = """
    watch: /a
    notify: {team: {url_file: ${CREDENTIALS_DIRECTORY}/slack}}
    http: {listen: "0.0.0.0:1", token_file: token}
    command: {run: [x, "${CREDENTIALS_DIRECTORY}"], rules: stall}
"""


def test_secrets_from_files(tmp_path, monkeypatch):
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    (tmp_path / "slack").write_text(f"\ufeff{SLACK}\r\n")
    (tmp_path / "token").write_text("hunter2\n")
    settings = load(tmp_path, FROM_FILES)
    assert settings.destinations[0].url.reveal() == SLACK
    assert settings.http.token.reveal() == "hunter2"


def test_only_the_daemon_needs_its_secrets(tmp_path, monkeypatch):
    monkeypatch.delenv("CREDENTIALS_DIRECTORY", raising=False)
    assert [error[0] for error in errors(tmp_path, FROM_FILES)] == ["2", "3", "4"]
    assert load(tmp_path, FROM_FILES, secrets=False).destinations[0].name == "team"


def test_an_empty_variable_in_a_path_is_always_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", "")
    (error,) = errors(tmp_path, "watch: ${SCRATCH}/runs", secrets=False)
    assert "${SCRATCH}" in error


def test_unusable_secret_files(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "lines").write_text("hunter2\nhunter2\n")
    for name, words in (("fifo", "empty"), ("lines", "not one line"), (".", "Is a directory")):
        (error,) = errors(tmp_path, f"watch: /a\nhttp: {{token_file: {name}}}")
        assert words in error


@pytest.mark.parametrize(
    ("http", "host", "port"),
    [
        ("{}", "127.0.0.1", 9477),
        ("8080", "127.0.0.1", 8080),
        ("localhost:1", "localhost", 1),
        ("{listen: '[::1]:2'}", "::1", 2),
        ("{listen: ':3', token: t}", "0.0.0.0", 3),
    ],
)
def test_listen(tmp_path, http, host, port):
    settings = load(tmp_path, f"watch: /a\nhttp: {http}")
    assert (settings.http.host, settings.http.port) == (host, port)


@pytest.mark.parametrize("listen", ["0.0.0.0:1", ":1", "[::]:1", "node7:1", "127.0.0.1.test:1"])
def test_a_token_is_required_off_loopback(tmp_path, listen):
    (error,) = errors(tmp_path, f"watch: /a\nhttp: {{listen: '{listen}'}}")
    assert "set `token`" in error


@pytest.mark.parametrize(
    "text",
    [
        "notify: slak://T/B/hunter2",
        "notify: hunter2",
        "notify: {team: {min_severity: critical}}",
        "notify: {team: {min_severity: ${SLACK_URL}}}",
        f"notify: {{team: {{url_file: {SLACK}}}}}",
        f"notify: {{team: {{url: {SLACK}, url_file: x}}}}",
        f"notify: {{{SLACK}: team}}",
        f"notify:\n  {SLACK}:\n  {SLACK}:",
        f"notify:\n  team {SLACK}\n  other: x",
        f'notify:\n  team: "{SLACK}',
        f"notify:\n  team:\t{SLACK}",
        f"notify: {{team: {MAIL}&pass=hunter2}}",
        "notify: {team: mailto://me:a,hunter2,b@127.0.0.1}",
        f"{SLACK}: x",
        f"rules: {SLACK}",
        f"stop: {SLACK}",
        "stop: ${HTTP_TOKEN}",
        "scan_interval: ${HTTP_TOKEN}",
        f"custom_rules: {{name: {SLACK}, when: {SLACK}}}",
        "custom_rules: {name: a, when: ${HTTP_TOKEN}}",
        f"custom_rules: {{name: a, when: x > 1, severity: {SLACK}}}",
        "http: hunter2",
        "http: {listen: 'localhost:99999', token: hunter2}",
        "http: {token: ''}",
        "http: {token:hunter2}",
        "http: {hunter2: token}",
        "http: {token: *hunter2}",
        "http: {token: !hunter2 }",
        "http: {token: !hunter2!x y}",
        "http: {token: [hunter2]}",
        "http: {allowed_hosts: 'https://hunter2.test/'}",
        "heartbeat: ftp://hunter2",
        "alertmanager: http://me:hunter2/@127.0.0.1",
        "command: {run: 'curl -H hunter2', rules: stall}",
    ],
)
def test_no_error_shows_a_secret(tmp_path, monkeypatch, text):
    set_variables(monkeypatch)
    assert "hunter2" not in "".join(errors(tmp_path, f"watch: /a\n{text}"))


def test_a_url_in_place_of_a_name_is_explained_but_not_shown(tmp_path):
    (error,) = errors(tmp_path, f"watch: {{path: /a, notify: {SLACK}}}\nnotify: {SLACK}")
    assert "top-level `notify`" in error and "hunter2" not in error
