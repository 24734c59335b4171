"""A URL that is given to `--notify` shows nowhere."""

import os
import subprocess

import psutil
import pytest

from tests.support.daemon import REPOSITORY, WATCHER
from tests.support.launching import Launch
from tests.support.waiting import wait_for
from watcher.cli.main import main

URL = "json://127.0.0.1:1/hunter2"


@pytest.mark.parametrize(
    "arguments",
    [
        f"watch runs --notfy {URL}",
        f"watch runs --notfy={URL}",
        "watch runs --notfy hooks.slack.com/services/T0/B0/hunter2",
        f"watch runs {URL}",
        f"--notify {URL} run -- true",
        f"run -notify {URL} -- true",
        f"run --notify {URL} {URL} -- true",
        f"run --restarts {URL} -- true",
        f"run --config {URL} -- true",
        f"run --res={URL} -- true",
        f"check runs --notify {URL}",
    ],
)
def test_a_mistyped_flag_prints_no_url(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    said = capsys.readouterr().err
    assert "error" in said
    assert "hunter2" not in said


def command_lines(pid):
    process = psutil.Process(pid)
    return " ".join(" ".join(each.cmdline()) for each in [process, *process.children(True)])


def test_run_takes_both_kinds_of_url_and_shows_neither(tmp_path, mail, slack):
    command = ["sh", "-c", "env; echo ready; read line; exit 3"]
    options = {"environment": {"WATCHER_NOTIFY": f" {slack.url} "}, "popen": {"stdin": -1}}
    with Launch(tmp_path, command, f"--notify '{mail.url}'", **options) as job:
        job.wait_for_output("ready")
        assert mail.url not in command_lines(job.process.pid)
        job.process.communicate(b"\n")
    assert slack.url not in job.output
    assert (len(mail.messages), len(slack.messages)) == (1, 1)


def test_watch_hides_its_url(tmp_path):
    command = [*WATCHER, "watch", tmp_path, f"--notify={URL}"]
    with subprocess.Popen(command, cwd=REPOSITORY, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: os.path.isdir(os.path.expanduser("~/.local/state/watcher")))
            assert "hunter2" not in command_lines(process.pid)
        finally:
            process.kill()
