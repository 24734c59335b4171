"""`watcher why` on logs and on runs as they lie on disk."""

import json
import os
import time

import pytest

from tests.support.job_logs import OOM, append, bar, raised
from tests.support.runs import save
from watcher.cli.main import main

HOUR_AGO = time.time() - 3600


@pytest.fixture
def why(capsys):
    def ask(path, *options):
        code = main(["why", str(path), "--format", "json", *map(str, options)])
        answer = json.loads(capsys.readouterr().out)
        assert code == (answer["cause"] != "none")
        return answer["cause"], answer["evidence"]

    return ask


@pytest.fixture
def run(tmp_path):
    save(tmp_path / "runs/gpt", 50, at=HOUR_AGO)
    return tmp_path / "runs/gpt"


def write(path, text, age=0):
    append(path, text)
    os.utime(path, (time.time() - age,) * 2)


def callback_log(run, *events):
    common = {"v": 1, "time": 1.0, "host": "elsewhere", "pid": 7, "launch": "a", "step": 50}
    append(run / "watcher_log.jsonl", "".join(json.dumps(common | e) + "\n" for e in events))


def test_a_log_file_in_words(tmp_path, capsys):
    write(tmp_path / "job.out", raised(f"{OOM} token=hunter2"))
    assert main(["why", str(tmp_path / "job.out")]) == 1
    printed = capsys.readouterr().out
    assert "out of GPU memory" in printed
    assert "gradient_checkpointing" in printed
    assert "hunter2" not in printed


def test_only_the_end_of_a_huge_log_is_read(tmp_path, why):
    with open(tmp_path / "job.out", "wb") as log:
        log.seek(2**33)
        log.write(raised("KeyError: 1").encode())
    assert why(tmp_path / "job.out") == ("exception", "KeyError: 1")


@pytest.mark.parametrize("make", [lambda path: None, os.mkfifo, os.mkdir])
def test_what_is_neither_log_nor_run_is_refused(tmp_path, make, capsys):
    make(tmp_path / "x")
    assert main(["why", str(tmp_path / "x")]) == 2
    assert str(tmp_path / "x") in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["gpt/train.log", "gpt/logs/slurm-7.err", "gpt.out", "gpt/log.txt"]
)
def test_a_runs_output_is_found(run, why, name):
    write(run.parent / name, raised(OOM))
    assert why(run) == ("gpu_memory", OOM)


def test_a_job_that_saved_nothing(tmp_path, why):
    write(tmp_path / "train.log", raised(OOM))
    assert why(tmp_path) == ("gpu_memory", OOM)


def test_an_error_from_before_the_last_save_is_no_cause(run, why):
    write(run / "train.log", raised(OOM), age=7200)
    assert why(run) == ("none", None)


def test_nor_is_that_of_an_earlier_job(run, why):
    write(run / "slurm-9.out", raised(OOM), age=60)
    write(run / "slurm-10.out", "starting\n")
    assert why(run) == ("none", None)


@pytest.mark.parametrize(
    ("name", "head", "cause"),
    [
        ("gpt-7.out", "", "gpu_memory"),
        ("7.out", "output_dir=runs/gpt\n", "gpu_memory"),
        ("7.out", "output_dir=runs/gpt-large\n", "none"),
        ("7.out", "", "none"),
    ],
)
def test_of_shared_job_logs_only_the_runs_own_counts(run, tmp_path, why, name, head, cause):
    save(run.parent / "bert", 50, at=HOUR_AGO)
    write(tmp_path / "logs" / name, head + raised(OOM))
    write(tmp_path / "logs/8.out", bar(0, 9))
    config = tmp_path / "watcher.yaml"
    config.write_text("watch: [{path: runs, job_logs: ['../../logs/*.out']}]")
    assert why(run, "--config", config)[0] == cause


def test_the_first_of_the_ranks_errors_is_not_the_lost_peer(run, why):
    lost = {"event": "failure", "errors": ["RuntimeError: Connection closed by peer"]}
    own = {"event": "failure", "launch": "b", "errors": ["KeyError: 'x'"]}
    callback_log(run, {"event": "start", "ranks": 2}, lost, own)
    assert why(run) == ("exception", "KeyError: 'x'")
    callback_log(run, {"event": "start", "launch": "c", "ranks": 2})
    assert why(run) == ("none", None)


def test_an_exit_with_no_exception_is_explained_by_the_output(run, why):
    callback_log(run, {"event": "start", "ranks": 1}, {"event": "failure", "errors": []})
    write(run / "train.log", raised(OOM, top="main"))
    assert why(run) == ("gpu_memory", OOM)


@pytest.mark.parametrize("odd", [None, 3, "x", [3], {"a": 1}, "\0"])
def test_odd_fields_in_the_callbacks_log_name_no_cause(run, why, odd):
    start = dict.fromkeys(("ranks", "output", "slurm_job", "slurm_restarts"), odd)
    failure = dict.fromkeys(("errors", "cause", "evidence"), odd)
    callback_log(run, {"event": "start"} | start, {"event": "failure"} | failure)
    assert why(run) == ("none", None)


@pytest.mark.parametrize(("second", "cause"), [("stack", "cancelled"), ("", "none")])
def test_sigterm_counts_only_if_every_rank_got_it(run, why, second, cause):
    callback_log(run, {"event": "start", "ranks": 2})
    write(run / "_watcher-stacks/0.sigterm", "stack")
    write(run / "_watcher-stacks/1.sigterm", second)
    assert why(run)[0] == cause


def test_a_hang_is_blamed_on_the_rank_that_is_not_waiting(run, why):
    callback_log(run, {"event": "start", "ranks": 3})
    os.utime(run / "watcher_log.jsonl", (HOUR_AGO + 1,) * 2)
    loop = '  File "/env/site-packages/transformers/trainer.py", line 9 in _inner_training_loop\n'
    waiting = (
        '  File "/env/site-packages/torch/distributed/distributed_c10d.py", line 5 in barrier\n'
    )
    for rank, frame in enumerate([waiting, waiting, '  File "/code/data.py", line 4 in fetch\n']):
        write(run / f"_watcher-stacks/{rank}.stuck", f"Thread 0x1 (most recent):\n{frame}{loop}")
    assert why(run) == ("hung", "fetch (data.py:4), on rank 2")
