import json
import math
import os
import signal
import sys

import psutil
import pytest
from msgspec.structs import replace

from tests.support.waiting import wait_for
from watcher.actions.command import run_command
from watcher.model.action import ActionError, RunCommand
from watcher.model.incident import Severity
from watcher.model.status import IncidentRecord
from watcher.settings import Command

INCIDENT = IncidentRecord(
    run="/runs/a $(b); \udcff",
    rule="non_finite",
    severity=Severity.CRITICAL,
    step=175,
    end_step=None,
    metric="grad\0norm",
    value=math.nan,
    message="It is NaN.\nReally.",
    last_good_checkpoint=None,
)
ACTION = RunCommand(
    run=INCIDENT.run,
    watch="/runs",
    name="",
    command="",
    incident=INCIDENT,
    incident_id="ab-1",
    attempt=2,
)
RECORD = """
import json, os, sys
json.dump([sys.argv[2:], dict(os.environ), sys.stdin.read()], open(sys.argv[1], "w"))
"""


def command(*words, timeout=60):
    return Command(run=tuple(map(str, words)), rules=("non_finite",), timeout=timeout)


def record(tmp_path, *arguments, hidden=()):
    seen = tmp_path / "seen"
    run_command(command(sys.executable, "-c", RECORD, seen, *arguments), ACTION, hidden)
    return json.loads(seen.read_text())


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_program_gets_its_arguments_as_typed_and_the_incident_twice(tmp_path):
    arguments, environment, stdin = record(tmp_path, "$WATCHER_RUN", "*; b")
    assert arguments == ["$WATCHER_RUN", "*; b"]
    assert {name: value for name, value in environment.items() if name.startswith("WATCHER_")} == {
        "WATCHER_INCIDENT_ID": "ab-1",
        "WATCHER_ATTEMPT": "2",
        "WATCHER_RUN": INCIDENT.run,
        "WATCHER_RULE": "non_finite",
        "WATCHER_SEVERITY": "critical",
        "WATCHER_STEP": "175",
        "WATCHER_CAUSE": "",
        "WATCHER_METRIC": "grad\\x00norm",
        "WATCHER_VALUE": "NaN",
        "WATCHER_MESSAGE": "It is NaN.\\nReally.",
        "WATCHER_LAST_GOOD_CHECKPOINT": "",
    }
    document = json.loads(stdin, parse_constant=pytest.fail)
    assert (document["run"], document["value"], document["step"]) == (INCIDENT.run, "NaN", 175)


def test_secrets_and_the_service_manager_stay_behind(tmp_path, monkeypatch):
    hidden = [
        "slack://T0/B0/tokenTOKEN1",
        "mailtos://alexander:pw1@10.0.0.1",
        "x://a:long%40words@h",
    ]
    withheld = {
        "SLACK_URL": hidden[0],
        "SLACK_TOKEN": "tokenTOKEN1",
        "BOTH": f"{hidden[0]},other",
        "MAIL_PASSWORD": "pw1",
        "ENCODED_PASSWORD": "long@words",
        "NOTIFY_SOCKET": str(tmp_path / "notify"),
        "WATCHDOG_USEC": "5",
    }
    passed = {"SLURM_NTASKS": "1", "EMPTY": "", "USER": "alexander", "KIND": "slack"}
    for name, value in (withheld | passed).items():
        monkeypatch.setenv(name, value)
    _, environment, _ = record(tmp_path, hidden=hidden)
    assert not withheld.keys() & environment.keys()
    assert passed.items() <= environment.items()


def test_a_failure_quotes_the_last_line_without_secrets():
    script = "seq 100000; printf 'bad token hunter2hunter2\\033\\n' >&2; exit 3"
    with pytest.raises(ActionError) as failure:
        run_command(command("sh", "-c", script), ACTION, ["hunter2hunter2"])
    assert str(failure.value) == "sh exited with status 3: bad token <secret>\\x1b"


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["/absent/requeue"], "requeue could not start: No such file"),
        (["true", "a\0b"], "true could not start: embedded null"),
        (["sh", "-c", "kill -9 $$"], "sh was killed by signal 9"),
    ],
)
def test_other_failures_name_their_cause(words, reason):
    with pytest.raises(ActionError, match=reason):
        run_command(command(*words), ACTION)


def test_the_time_limit_kills_children_too(tmp_path):
    script = 'trap "" TERM; sleep 600 & echo $! > "$0"; wait'
    with pytest.raises(ActionError, match="time limit of 2s"):
        run_command(command("sh", "-c", script, tmp_path / "pid", timeout=2), ACTION)
    wait_for(lambda: is_gone(int((tmp_path / "pid").read_text())))


def test_a_job_left_in_the_background_is_neither_awaited_nor_killed(tmp_path):
    outcome = run_command(
        command("sh", "-c", 'sleep 600 & echo $! > "$0"', tmp_path / "pid"), ACTION
    )
    pid = int((tmp_path / "pid").read_text())
    assert not is_gone(pid)
    os.kill(pid, signal.SIGKILL)
    assert outcome == "sh exited with status 0"


def test_a_program_may_ignore_a_huge_incident():
    huge = replace(ACTION, incident=replace(INCIDENT, message="x" * 1_000_000))
    assert run_command(command("true"), huge) == "true exited with status 0"
