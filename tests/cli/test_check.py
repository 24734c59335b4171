"""`check` and `last-good`, as processes."""

import json
import os
import pty
import re
import shutil
import subprocess
import time

import pytest

from tests.support.daemon import REPOSITORY, WATCHER, watcher
from tests.support.runs import save

SHARED = REPOSITORY.parent / "shared"
needs_shared = pytest.mark.skipif(not (SHARED / "samples").is_dir(), reason="../shared is absent")


def check(*arguments):
    result = watcher("check", *arguments, "--format", "json")
    lines = result.stdout.splitlines()
    return result, [json.loads(line, parse_constant=pytest.fail) for line in lines]


def test_json_is_strict_and_has_the_promised_fields(tmp_path):
    rows = [{"step": 5, "loss": 1.0, "grad_norm": 1.0}, {"step": 10, "loss": float("nan")}]
    save(tmp_path, 5, rows=rows[:1])
    save(tmp_path, 10, rows=rows)
    result, (incident,) = check(tmp_path)
    assert result.returncode == 1
    assert incident.pop("message")
    assert incident == {
        "run": str(tmp_path),
        "rule": "non_finite",
        "severity": "critical",
        "step": 10,
        "end_step": None,
        "metric": "loss",
        "value": "NaN",
        "last_good_checkpoint": str(tmp_path / "checkpoint-5"),
    }


def test_an_old_healthy_run_is_quiet_and_nothing_is_stored_or_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    save(tmp_path / "gpt", 200, at=1_000_000)
    (tmp_path / "cfg.yaml").write_text("watch: .\nkeep_last_good: true\nnotify: ${UNSET_URL}\n")
    before = sorted(tmp_path.rglob("*"))
    result, incidents = check(tmp_path, "--config", tmp_path / "cfg.yaml")
    assert (result.returncode, incidents, sorted(tmp_path.rglob("*"))) == (0, [], before)


@pytest.mark.parametrize("content", [b"", b'{"log_history": [{"lo', bytes(range(256)), b"[1, 2]"])
def test_a_bad_file_is_named_and_the_other_runs_are_still_reported(tmp_path, content):
    save(tmp_path / "gpt", 200, nan_at=175)
    bad = save(tmp_path / "bad", 200)
    bad.write_bytes(content)
    result, incidents = check(tmp_path, tmp_path / "absent")
    assert (result.returncode, len(incidents)) == (2, 1)
    assert f"error: {bad}: " in result.stderr
    assert f"error: {tmp_path}/absent: " in result.stderr
    assert "Traceback" not in result.stderr


def test_rules_come_from_the_watched_path_that_holds_the_run(tmp_path):
    for name in ("a", "b"):
        save(tmp_path / name, 400, spike_at=175)
    (tmp_path / "cfg.yaml").write_text("watch: {path: a, rules: {loss_spike: off}}\n")
    _, incidents = check(tmp_path, "--config", tmp_path / "cfg.yaml")
    assert [each["run"] for each in incidents] == [str(tmp_path / "b")]


def test_a_large_tree_shows_progress_on_a_terminal_and_keeps_stdout_clean(tmp_path):
    for n in range(25):
        save(tmp_path / f"run-{n}", 200, nan_at=175)
    reader, terminal = pty.openpty()
    command = [*WATCHER, "check", tmp_path, "--format", "json"]
    environment = os.environ | {"TERM": "xterm"}
    options = {"cwd": REPOSITORY, "stdout": subprocess.PIPE, "stderr": terminal, "env": environment}
    with subprocess.Popen(command, **options) as process, open(reader, "rb", buffering=0) as screen:
        assert len([json.loads(line) for line in process.stdout]) == 25
        assert b"Checking runs" in screen.read(65536)
    os.close(terminal)


def test_last_good_prints_only_the_path(tmp_path):
    run = tmp_path / "odd \udcff name"
    for step in (100, 150, 200):
        save(run, step, nan_at=175, at=step)
    result = watcher("last-good", run, text=False)
    assert (result.returncode, result.stdout) == (0, os.fsencode(run / "checkpoint-150") + b"\n")


def test_last_good_after_a_healed_spike_is_the_newest_checkpoint(tmp_path):
    for step in (150, 180, 400):
        save(tmp_path, step, spike_at=175, at=step)
    assert watcher("last-good", tmp_path).stdout == f"{tmp_path}/checkpoint-400\n"
    shutil.rmtree(tmp_path / "checkpoint-400")
    assert watcher("last-good", tmp_path).stdout == f"{tmp_path}/checkpoint-150\n"


def test_last_good_exits_1_with_no_good_checkpoint_and_2_for_many_runs(tmp_path):
    for name in "ab":
        save(tmp_path / name, 200, nan_at=175)
    results = [watcher("last-good", path) for path in (tmp_path / "a", tmp_path)]
    assert [(each.returncode, each.stdout) for each in results] == [(1, ""), (2, "")]


@needs_shared
def test_the_samples_give_their_right_answers():
    result, incidents = check(*sorted((SHARED / "samples").iterdir()))
    steps = {}
    for each in incidents:
        steps.setdefault((os.path.basename(each["run"]), each["rule"]), []).append(each["step"])
    drops = steps.pop(("swift.json", "throughput_drop"))
    assert set(steps.pop(("swift.json", "loss_spike"))) - {20000} == {7500, 12500}
    assert steps == {("gaudi-titled.txt", "memory_ceiling"): [10]}
    assert any(28000 <= step <= 29500 for step in drops)
    assert len(drops) <= 10
    assert not any(10500 <= step <= 27500 for step in drops)
    assert result.returncode == 1
    assert "hub-viewer-page.txt" in result.stderr


@needs_shared
def test_the_recorded_runs_give_their_right_answers(tmp_path):
    runs = shutil.copytree(
        SHARED / "recorded", tmp_path / "recorded", copy_function=shutil.copyfile
    )
    for line in (runs / "mtimes.tsv").read_text().splitlines():
        path, at = line.split("\t")
        os.utime(runs / path, (float(at), float(at)))
    incidents = check(runs)[1]
    found = {(os.path.basename(each["run"]), each["rule"]): each for each in incidents}
    deadlines = {
        ("nan", "non_finite"): 180,
        ("nan-unfiltered", "non_finite"): 180,
        ("resume-before", "non_finite"): 180,
        ("spike", "loss_spike"): 175,
        ("diverge", "loss_divergence"): 205,
        ("diverge", "eval_regression"): 250,
        ("overfit", "eval_regression"): 250,
        ("slow", "throughput_drop"): 250,
    }
    assert len(found) == len(incidents)
    assert found.keys() - {("early-stop", "eval_regression")} == deadlines.keys()
    for key, deadline in deadlines.items():
        assert 173 <= found[key]["step"] <= deadline
        assert found[key]["last_good_checkpoint"].endswith("checkpoint-150")
    assert found["spike", "loss_spike"]["end_step"] <= 250
    by_250 = check(runs / "diverge/checkpoint-250")[1]
    assert "critical" in [each["severity"] for each in by_250]


def test_a_pipe_is_refused_by_name():
    result = watcher("check", "/dev/stdin", input="[]")
    assert (result.returncode, result.stderr) == (2, "error: /dev/stdin: not a regular file\n")


def test_a_save_in_progress_is_a_note_unless_there_is_nothing_else(tmp_path):
    save(tmp_path, 200).unlink()
    alone = check(tmp_path)[0]
    save(tmp_path, 100, at=1)
    beside = check(tmp_path)[0]
    assert (alone.returncode, alone.stderr.count("incomplete")) == (2, 1)
    assert (beside.returncode, beside.stderr[:5]) == (0, "note:")


def test_the_html_report_is_dated_and_names_what_it_could_not_read(tmp_path):
    save(tmp_path / "runs/healed", 400, spike_at=175)
    bad = save(tmp_path / "runs/bad", 200)
    bad.write_text("{")
    assert watcher("check", tmp_path / "runs", "--html", tmp_path / "r.html").returncode == 2
    report = (tmp_path / "r.html").read_text()
    assert "1 run checked: 1 recovered; 1 could not be read" in report
    assert str(bad) in report
    assert "loss_spike, resolved" in report
    assert re.search(r"\d{4}-\d\d-\d\d \d\d:\d\d", report)


@pytest.mark.parametrize(("path", "file"), [("rnus", "r.html"), ("runs", "notes.txt")])
def test_a_mistyped_path_overwrites_nothing(tmp_path, path, file):
    save(tmp_path / "runs", 100)
    (tmp_path / file).write_text("mine")
    result = watcher("check", tmp_path / path, "--html", tmp_path / file)
    assert (result.returncode, (tmp_path / file).read_text()) == (2, "mine")
    assert file in result.stderr


def test_metrics_that_are_not_charted_are_named(tmp_path):
    evals = {f"eval_task{n:02}": 0.5 for n in range(26)}
    save(tmp_path, 5, rows=[{"step": 5, "loss": 1.0}, {"step": 5, **evals}])
    result = watcher("check", tmp_path, "--html", tmp_path / "r.html")
    for text in (result.stdout, (tmp_path / "r.html").read_text()):
        assert "Left out: eval_task24, eval_task25." in text


def test_the_report_says_what_ended_a_run_and_how_to_resume(tmp_path):
    save(tmp_path, 100, at=time.time() - 60)
    error = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
    trace = f'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n{error}\n'
    (tmp_path / "train.log").write_text(trace)
    result = watcher("check", tmp_path)
    assert (result.returncode, error in " ".join(result.stdout.split())) == (1, True)
    assert "1 critical" in result.stdout
    assert f'resume_from_checkpoint="{tmp_path}/checkpoint-100"' in result.stdout
