"""The alert of a death arrives, whatever is down or full when `watcher run` exits."""

import signal
import subprocess

import psutil
import pytest

from tests.support.daemon import REPOSITORY, WATCHER
from tests.support.launching import Launch
from tests.support.waiting import wait_for

DIES = ["sh", "-c", "exit 3"]


def senders(folder):
    found = psutil.process_iter(["cmdline"])
    return [p for p in found if f"{folder}/state/unsent" in " ".join(p.info["cmdline"] or [])]


@pytest.mark.parametrize("sender_is_killed", [False, True])
def test_it_arrives_once_the_destination_is_back(tmp_path, slack, sender_is_killed):
    slack.down()
    secret = slack.url.rpartition("/")[2]
    with Launch(tmp_path, DIES, f"--notify {slack.url}") as job:
        job.wait_for_output("critical")
        # Any signal cuts the wait at exit short.
        wait_for(lambda: job.process.send_signal(signal.SIGURG) or job.process.poll() is not None)
        assert job.finish() == 3
        assert "once it answers again" in job.output
        sender = wait_for(lambda: senders(tmp_path))[0]
        assert secret not in f"{sender.cmdline()} {sender.environ()}"
        stored = [each for each in (tmp_path / "state").rglob("*") if each.is_file()]
        assert not any(secret.encode() in each.read_bytes() for each in stored)
        if sender_is_killed:
            sender.kill()
            wait_for(lambda: not senders(tmp_path))
        slack.up()
        if sender_is_killed:
            again = ["run", "--config", job.config, "--notify", slack.url, "--", "true"]
            subprocess.run([*WATCHER, *again], cwd=REPOSITORY, check=True)
        wait_for(lambda: not senders(tmp_path))
    assert ["stall" in each.title for each in slack.messages] == [True]


def test_a_full_state_disk_stops_neither_the_job_nor_its_alert(tmp_path, slack):
    (tmp_path / "state").mkdir()
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=8k x "$0" && exec "$@"']
    on_full_disk = [*mount, tmp_path / "state"]
    if subprocess.run([*on_full_disk, "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs a mount namespace")
    (tmp_path / "run.yaml").write_text("state_dir: state\n")
    run = ["run", "--config", tmp_path / "run.yaml", "--notify", slack.url, "--", *DIES]
    command = [*on_full_disk, "env", f"TMPDIR={tmp_path}", *WATCHER, *run]
    assert subprocess.run(command, cwd=REPOSITORY, check=False).returncode == 3
    assert ["stall" in each.title for each in slack.messages] == [True]
