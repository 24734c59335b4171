import json
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]


def notify(tmp_path, **config):
    path = tmp_path / "config.yaml"
    path.write_text(json.dumps({"watch": str(tmp_path), "state_dir": "state", **config}))
    command = [sys.executable, "-m", "tests.support.loopback", "test-notify", "--config", path]
    return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=120)


def test_each_destination_gets_one_message(tmp_path, slack, mail, web):
    urls = {"team": slack.bot_url, "oncall": {"url": mail.url, "min_severity": "critical"}}
    result = notify(tmp_path, notify=urls, alertmanager=[web.url])
    assert result.stdout.splitlines() == ["team: sent", "oncall: sent", "alertmanager: sent"]
    assert result.returncode == 0
    received = slack.messages, slack.uploads, mail.messages, web.requests
    assert [len(each) for each in received] == [1, 1, 1, 1]
    assert not (tmp_path / "state").exists()


def test_a_failure_is_named_and_the_rest_are_tried(tmp_path, slack, mail):
    slack.refuse = lambda request: (404, "no_service")
    result = notify(tmp_path, notify={"team": slack.url, "oncall": mail.url})
    assert result.stdout == "team: failed: HTTP 404 Not Found (no_service)\noncall: sent\n"
    assert result.returncode == 1
    assert "Secret123" not in result.stderr


def test_no_destination_is_said_plainly(tmp_path):
    result = notify(tmp_path)
    assert "has no destination" in result.stderr
    assert result.returncode == 2
