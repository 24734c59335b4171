"""`watcher run` on jobs that no framework reports."""

import os
import subprocess
import sys

import pytest

from tests.support.launching import Launch
from tests.support.waiting import wait_for
from watcher.cli.main import main
from watcher.launcher import transcript
from watcher.launcher.transcript import Transcript

# It turns NaN at step 40, and then waits for the test.
LOOP = """
import os, sys
{before}
for step in range(1, 61):
    loss = 2 / step**0.3 if step < 40 else float("nan")
    {log}
sys.stdin.readline()
"""
PRINTS = "print(f'step {step}/60 | loss {loss:.4f}')"
HEADER = "open('far/away/curve.csv', 'w').write('step,loss\\n')"
WRITES_CSV = "with open('far/away/curve.csv', 'a') as file: file.write(f'{step},{loss}\\n')"
OPENS_CSV = "file = open('far/away/curve.csv', 'w'); file.write('step,loss\\n')"
HOLDS_CSV = "print(step, loss, sep=',', file=file, flush=step < 9)"
WRITES_JSON = "print(json.dumps({'step': step, 'loss': loss}), file=open('far/away/m.jsonl', 'a'))"
LOGGING = "import logging; logging.basicConfig(filename='far/away/train.log', level=10)"
PIPE = subprocess.PIPE


def script(folder, log, before=""):
    (folder / "far/away").mkdir(parents=True)
    path = folder / "train.py"
    path.write_text(LOOP.format(log=log, before=f"os.chdir({str(folder)!r})\n{before}"))
    return [sys.executable, path]


def alerts(server):
    return [each.title for each in server.messages if "finished" not in each.title]


@pytest.mark.parametrize(
    ("log", "before", "stdout", "source"),
    [
        (PRINTS, "", PIPE, "printed output"),
        (PRINTS, "os.write(1, os.urandom(10**6) + b'x' * 10**8 + b'\\n')", -3, "printed output"),
        (WRITES_CSV, HEADER, PIPE, "far/away/curve.csv"),
        (WRITES_JSON, "import json", PIPE, "far/away/m.jsonl"),
        (PRINTS.replace("print", "logging.info"), LOGGING, PIPE, "far/away/train.log"),
        (f"{PRINTS}\n    {WRITES_CSV}", HEADER, PIPE, ""),
        (f"{PRINTS}\n    {HOLDS_CSV}", OPENS_CSV, PIPE, ""),
    ],
    ids=["printed", "flood", "csv", "json lines", "own log file", "printed and csv", "held csv"],
)
def test_nan_is_told_once_while_the_job_runs(tmp_path, slack, log, before, stdout, source):
    options = {"popen": {"stdin": PIPE, "stdout": stdout}, "environment": {"PYTHONUNBUFFERED": ""}}
    with Launch(tmp_path, script(tmp_path, log, before), notify=[slack.url], **options) as job:
        wait_for(lambda: slack.messages)
        job.process.communicate(b"\n")
        assert job.finish() == 0
    assert alerts(slack) == ["[critical] train.py: non_finite at step 40"]
    (found,) = [line for line in job.output.splitlines() if "watching" in line]
    assert found.endswith(source)
    (run,) = (tmp_path / "state").glob("*/runs/train.py")
    assert main(["check", str(run)]) == 1


def test_a_program_that_is_no_python_and_is_quickly_over(tmp_path, slack):
    lines = 'for i in $(seq 30); do echo "iter $i: loss 1.$((99 - i))"; done'
    command = ["sh", "-c", f": fit.sh; {lines}; printf 'iter 31: loss nan\\niter 32: loss nan'"]
    with Launch(tmp_path, command, notify=[slack.url]) as job:
        assert job.finish() == 0
    assert alerts(slack) == ["[critical] fit.sh: non_finite at step 31"]


def test_a_job_with_no_metrics_is_said_to_have_none_and_sends_nothing(tmp_path, slack, capsys):
    data = tmp_path / "data.jsonl"
    source = f"print('0% packet loss'); open({str(data)!r}, 'w').write('{{\"step\": 1}}\\n' * 9)"
    with Launch(tmp_path, [sys.executable, "-c", source], notify=[slack.url]) as job:
        assert job.finish() == 0
    assert job.output.count("watcher: no metrics") == 1
    assert not slack.messages
    main(["status", "--config", str(job.config), "--format", "json"])
    assert '"runs": []' in capsys.readouterr().out
    assert not list((tmp_path / "state").rglob("output.log"))


def test_a_transcript_has_whole_lines_of_text_from_each_stream(tmp_path):
    kept = Transcript(str(tmp_path / "output.log"))
    kept.add(0, b"loss 1.")
    kept.add(1, b"bar 1\rbar 2\r\x00\x01 binary\n" + b"x" * 10**5)
    kept.add(0, b"25\n\xe9\nlast")
    kept.add(1, b"7\n")
    kept.end_lines()
    assert (
        tmp_path / "output.log"
    ).read_bytes().decode() == "bar 1\rbar 2\rloss 1.25\n\ufffd\nlast\n"


def test_a_transcript_stays_small(tmp_path, monkeypatch):
    monkeypatch.setattr(transcript, "_LARGEST", 1000)
    kept = Transcript(str(tmp_path / "output.log"))
    for step in range(1000):
        kept.add(0, b"step %d\n" % step)
        assert os.path.getsize(kept.path) < 1000
    steps = [int(line[5:]) for line in (tmp_path / "output.log").read_text().splitlines()]
    assert steps == list(range(steps[0], 1000))
    assert len(steps) > 20
