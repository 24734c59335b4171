"""The daemon, `check`, `why`, the report and `watcher run` give one answer for one folder."""

import json
import os
import re
import shlex
import time

import pytest

from tests.support.daemon import Stepped
from tests.support.job_logs import OOM, append, bar, raised
from tests.support.launching import Launch, replay
from tests.support.runs import save
from watcher.cli.main import main

FULL = "OSError: [Errno 28] No space left on device"
HOUR = 3600
# The last step saved, of 100; how the job's output ends; and the cause.
ENDINGS = {
    "finished": (100, bar(90, 100), None),
    "disk-full-at-the-last-save": (100, raised(FULL), "disk_full"),
    "last-evaluation-failed": (100, raised("KeyError: 'labels'"), "exception"),
    "out-of-memory": (50, bar(0, 60) + raised(OOM), "gpu_memory"),
    "error-caught-then-exit": (50, bar(0, 60) + raised(OOM, top="main"), "gpu_memory"),
    "killed": (50, "train.sh: line 3: 42 Killed                  python train.py\n", "crash"),
}


def lay_out(run, step, output, age):
    at = time.time() - age
    for earlier in (20, 10, 0):
        save(run, step - earlier, max_steps=100, at=at - earlier)
    append(run / "train.log", output)
    for path in (run / "train.log", run):
        os.utime(path, (at + 1, at + 1))


def command(capsys, *arguments):
    capsys.readouterr()
    code, (printed, said) = main(list(map(str, arguments))), capsys.readouterr()
    assert code != 2, said
    return code, printed


def kind_in_report(capsys, run, *options):
    report = run.parent.parent / "report.html"
    command(capsys, "check", run, "--html", report, *options)
    return re.search(r'data-kind="(\w+)"', report.read_text())[1], report.read_text()


@pytest.mark.parametrize("name", ENDINGS)
def test_an_ending_from_before_the_daemon_started(tmp_path, capsys, name):
    step, output, cause = ENDINGS[name]
    run = tmp_path / "runs/gpt"
    lay_out(run, step, output, age=2 * HOUR)

    with Stepped(tmp_path) as daemon:
        daemon.look()
        status = daemon.status("gpt")
    assert [each.cause for each in status.incidents] == [cause] * bool(cause)
    assert status.state in (["finished"] if step == 100 else ["died", "stalled"])
    assert daemon.alerts() == []

    code, answer = command(capsys, "why", run, "--format", "json")
    assert (code, json.loads(answer)["cause"]) == (bool(cause), cause or "none")
    code, lines = command(capsys, "check", run, "--format", "json")
    found = [json.loads(line) for line in lines.splitlines()]
    assert (code, [each["rule"] for each in found]) == (bool(cause), ["stall"] * bool(cause))
    assert kind_in_report(capsys, run)[0] == ("open" if cause else "quiet")
    if cause:
        said = json.loads(answer)["message"]
        assert (found[0]["cause"], found[0]["message"]) == (cause, said)
        assert status.incidents[0].message.endswith(said)


@pytest.mark.parametrize("log", ["gpt/train.log", "gpt.log"])
def test_a_failure_soon_after_the_last_step_is_news(tmp_path, log):
    with Stepped(tmp_path) as daemon:
        append(daemon.runs / log, "{'loss': 1.2}\n")
        save(daemon.runs / "gpt", 100, max_steps=100)
        daemon.look()
        append(daemon.runs / log, raised(FULL))
        daemon.advance(60)
        assert daemon.alerts()[1:] == ["[critical] gpt: stall, disk full at step 100"]


@pytest.mark.parametrize(
    ("launch", "then", "cause"),
    [
        ("healthy", "true", None),
        ("healthy", f"printf %s {shlex.quote(raised(FULL))} >&2; exit 1", "disk_full"),
        ("oom", "exit 1", "gpu_memory"),
        ("crash", "exit $?", "crash"),
        ("quit", "true", None),
    ],
)
def test_an_ending_under_watcher_run(tmp_path, capsys, mail, launch, then, cause):
    run = tmp_path / "runs/run"
    script = f"{shlex.join(replay(run, launch))}; {then}"
    with Launch(tmp_path, ["sh", "-c", script], notify=mail.url) as launched:
        assert bool(launched.finish()) == bool(cause)
    code, answer = command(capsys, "why", run, "--format", "json")
    assert (code, json.loads(answer)["cause"]) == (bool(cause), cause or "none")
    told = [each.text for each in mail.messages if "stall" in each.title]
    assert [json.loads(answer)["message"] in each for each in told] == [True] * bool(cause)
    assert command(capsys, "check", run)[0] == bool(cause)
    assert kind_in_report(capsys, run)[0] == ("open" if cause else "quiet")
    with Stepped(tmp_path, state_dir="daemon") as daemon:
        daemon.state_dir = tmp_path / "daemon"
        daemon.look()
        assert [each.cause for each in daemon.status("run").incidents] == [cause] * bool(cause)


def test_silence_is_a_stall_for_the_daemon_alone(tmp_path, capsys):
    run = tmp_path / "runs/gpt"
    lay_out(run, 50, bar(0, 60), age=2 * HOUR)
    with Stepped(tmp_path) as daemon:
        daemon.look()
        assert daemon.status("gpt").state == "stalled"
    assert command(capsys, "check", run, "--format", "json") == (0, "")
    assert command(capsys, "why", run)[0] == 0


def test_a_false_alarm_that_was_dismissed_sends_nobody_back(tmp_path, capsys):
    run = tmp_path / "runs/gpt"
    with Stepped(tmp_path) as daemon:
        save(run, 100)
        save(run, 200, nan_at=150)
        daemon.look()
        assert daemon.status("gpt").last_good_checkpoint.endswith("checkpoint-100")
        config = ("--config", daemon.config)
        assert command(capsys, "ack", "gpt", "--dismiss", *config)[0] == 0
        daemon.wait_for(lambda: daemon.status("gpt").incidents[0].dismissed)
        daemon.catch_up()
        newest = daemon.status("gpt").last_good_checkpoint
    assert newest.endswith("checkpoint-200")
    assert command(capsys, "last-good", run, *config) == (0, newest + "\n")
    assert command(capsys, "check", run, *config)[0] == 0
    kind, page = kind_in_report(capsys, run, *config)
    assert kind == "quiet" and "watcher rollback" not in page


def test_a_failure_after_the_last_step_is_found_in_a_log_outside_the_watched_path(tmp_path):
    log = tmp_path / "logs/gpt.out"
    with Stepped(tmp_path, watch=[{"path": "runs", "job_logs": ["../../logs/*.out"]}]) as daemon:
        append(log, "{'loss': 1.2}\n")
        save(daemon.runs / "gpt", 100, max_steps=100)
        daemon.look()
        daemon.advance(700)  # by when its weights are no longer verified again
        append(log, raised(FULL))
        daemon.advance(800)
        assert daemon.alerts()[1:] == ["[critical] gpt: stall, disk full at step 100"]
