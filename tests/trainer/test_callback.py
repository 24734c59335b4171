"""The callback inside the real Trainer, in this process. Only the tests import torch."""

import ast
import json
import math
import os
import shutil
import subprocess
import sys
import threading
import time
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tests.support.daemon import REPOSITORY, watcher
from tests.support.training import PATIENCE, checkpoints, launch_of, read_log
from tests.support.waiting import wait_for
from watcher.actions.stop import request_stop
from watcher.jobs.probes.host import Probes
from watcher.model.snapshot import CALLBACK_LOG, STACKS_FOLDER, STOP_REQUEST

pytestmark = pytest.mark.trainer


def make_trainer(run, flags="", after_step=None):
    """`after_step` maps a step to what happens at its end, just before the callback is called."""
    from transformers import TrainerCallback

    from tests.support import train
    from watcher.callback import WatcherCallback

    class Meddler(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            (after_step or {}).get(state.global_step, lambda: None)()

    words = f"--steps 20 --save-steps 10 --eval-steps 10 {flags}".split()
    trainer = train.make_trainer(train.parse_options(["--output-dir", str(run), *words]))
    trainer.add_callback(Meddler())
    trainer.add_callback(WatcherCallback())
    return trainer


def ask_to_stop(run):
    return lambda: request_stop(str(run), launch_of(run), "non_finite")


def test_the_log_holds_every_row_between_a_start_and_an_end(tmp_path):
    trainer = make_trainer(tmp_path)
    trainer.train()
    lines = read_log(tmp_path)
    assert [(line["event"], line["step"]) for line in (lines[0], lines[-1])] == [
        ("start", 0),
        ("end", 20),
    ]
    assert {(line["v"], line["pid"], line["max_steps"]) for line in lines} == {(1, os.getpid(), 20)}
    rows = read_log(tmp_path, "log")
    del trainer.state.log_history[-1]["total_flos"]  # Trainer's own printer takes it out first
    assert [row["logs"] | {"step": row["step"]} for row in rows] == trainer.state.log_history
    for row in rows:
        assert row["memory"][0]["pool"] == "host RAM"
        assert 0 < row["memory"][0]["used"] < row["memory"][0]["capacity"]
    phases = [(line["step"], line["phase"]) for line in read_log(tmp_path, "alive")]
    assert {(1, "train"), (10, "eval"), (10, "save"), (11, "train")} <= set(phases)


def test_the_probes_know_the_process_by_either_mark(tmp_path):
    make_trainer(tmp_path, "--steps 1").train()
    process = launch_of(tmp_path)
    assert Probes().is_alive(replace(process, started_at=process.started_at - 3600)) is True
    assert Probes().is_alive(replace(process, launch="no marks")) is True


def test_it_changes_nothing_about_training(tmp_path):
    from watcher.callback import WatcherCallback

    watched = make_trainer(tmp_path / "watched").train().training_loss
    plain = make_trainer(tmp_path / "plain")
    plain.remove_callback(WatcherCallback)
    assert plain.train().training_loss == watched


def test_only_rows_follow_the_end_and_nothing_comes_before_the_start(tmp_path):
    trainer = make_trainer(tmp_path, "--steps 2")
    trainer.evaluate()
    assert not (tmp_path / CALLBACK_LOG).exists()
    trainer.train()
    trainer.evaluate()
    assert [line["event"] for line in read_log(tmp_path)[-2:]] == ["end", "log"]


def test_any_logged_value_gives_strict_json(tmp_path):
    import numpy
    import torch

    trainer = make_trainer(tmp_path, "--steps 1")
    trainer.train()
    on_device = torch.ones(1, device="meta")
    values = [
        math.nan,
        -math.inf,
        numpy.float32("inf"),
        torch.tensor(2.0),
        on_device,
        {1},
        "\udcff",
    ]
    trainer.log(dict(zip("abcdefg", values, strict=True)))
    logged = read_log(tmp_path)[-1]["logs"]
    expected = ["NaN", "-Infinity", "Infinity", 2.0, None, None, "\udcff"]
    assert [logged[key] for key in "abcdefg"] == expected


def test_a_resume_appends_after_a_torn_line(tmp_path):
    make_trainer(tmp_path).train()
    first = launch_of(tmp_path)
    with open(tmp_path / CALLBACK_LOG, "a") as log:
        log.write('{"v":1,"ev')
    make_trainer(tmp_path).train(resume_from_checkpoint=str(tmp_path / "checkpoint-10"))
    lines = (tmp_path / CALLBACK_LOG).read_text().splitlines()
    start = json.loads(lines[lines.index('{"v":1,"ev') + 1])
    assert (start["event"], start["step"]) == ("start", 10)
    assert start["launch"] != first.launch


def test_a_deleted_log_comes_back(tmp_path):
    make_trainer(tmp_path, after_step={12: (tmp_path / CALLBACK_LOG).unlink}).train()
    assert [row["step"] for row in read_log(tmp_path, "log")] == [15, 20, 20, 20]


@pytest.mark.parametrize("obstacle", [os.mkdir, os.mkfifo, lambda path: path.symlink_to(path)])
def test_unusable_files_never_reach_training(tmp_path, obstacle, caplog):
    obstacle(tmp_path / CALLBACK_LOG)
    obstacle(tmp_path / STOP_REQUEST)
    assert make_trainer(tmp_path).train().global_step == 20
    assert caplog.text.count("WatcherCallback failed") <= 1


@pytest.mark.parametrize("text", ["", "{", "[]", "3", '{"launch": null}', "[" * 5000], ids=range(6))
def test_a_damaged_request_stops_nothing(tmp_path, text):
    (tmp_path / STOP_REQUEST).write_text(text)
    assert make_trainer(tmp_path, "--steps 3").train().global_step == 3


@pytest.mark.parametrize(
    ("flags", "step", "left"),
    [
        ("--steps 40", 20, "checkpoint-10"),
        ("--steps 200 --eval-steps 999 --save-strategy epoch", 130, "checkpoint-128"),
    ],
)
def test_a_stopped_run_makes_no_last_save(tmp_path, flags, step, left):
    flags += " --save-total-limit 1"
    make_trainer(tmp_path, flags, {step: ask_to_stop(tmp_path)}).train()
    assert checkpoints(tmp_path) == [left]
    assert read_log(tmp_path)[-1]["event"] == "end"
    assert not (tmp_path / STOP_REQUEST).exists()


def test_a_request_is_seen_with_no_save_or_log_in_sight(tmp_path):
    flags = "--steps 2000 --save-steps 9999 --eval-steps 9999 --logging-steps 9999"
    result = make_trainer(tmp_path, flags, {3: ask_to_stop(tmp_path)}).train()
    assert 3 <= result.global_step < 2000
    assert checkpoints(tmp_path) == []


def test_a_stale_request_misses_the_next_launch_of_the_same_process(tmp_path):
    trainer = make_trainer(tmp_path)
    trainer.train()
    ask_to_stop(tmp_path)()
    shutil.rmtree(tmp_path / "checkpoint-20")
    trainer.train(resume_from_checkpoint=True)
    assert checkpoints(tmp_path) == ["checkpoint-10", "checkpoint-20"]


def test_gpu_memory_is_the_peak_of_the_fullest_device_in_use(monkeypatch):
    """With stand-ins for the allocator's counters; an unused device is never touched."""
    import torch

    from watcher.callback import _read_memory

    sizes = {0: 80, 2: 40}
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    names = "allocated_bytes.all.peak", "reserved_bytes.all.current", "num_alloc_retries"
    assert all(name.split(".")[0] in torch.cuda.memory_stats.__doc__ for name in names)
    counters = [
        dict(zip(names, each, strict=True)) for each in ((50, 60, 0), (0, 0, 0), (30, 33, 2))
    ]
    monkeypatch.setattr(torch.cuda, "memory_stats", counters.__getitem__)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda each: (1, sizes[each]))
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda each: SimpleNamespace(total_memory=sizes[each])
    )
    reading = _read_memory(torch.device("cuda:0"), ranks=1)[0]
    card = {"used": 30, "capacity": 40, "outside": 6, "alloc_retries": 2}
    assert reading == {"pool": "GPU memory", **card, "accelerator": True}


@pytest.mark.parametrize(
    ("cgroup", "limit", "counters"),
    [
        ("0::/job/task", "job/memory.max", "anon 70\nfile 25\nshmem 5"),
        (
            "4:memory:/job/task",
            "memory/job/memory.limit_in_bytes",
            "total_cache 25\ntotal_rss 70\ntotal_shmem 5",
        ),
    ],
)
def test_cgroup_use_leaves_out_the_page_cache(tmp_path, cgroup, limit, counters):
    from watcher.callback import _cgroup_memory

    limit = Path("sys/fs/cgroup", limit)
    files = {"proc/self/cgroup": cgroup, limit: "100\n", limit.with_name("memory.stat"): counters}
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert _cgroup_memory(str(tmp_path)) == [(75, 100)]


def test_training_leaves_the_process_and_the_folder_as_they_were(tmp_path):
    hook = sys.excepthook
    make_trainer(tmp_path, "--steps 2").train()
    assert sys.excepthook is hook
    assert not (tmp_path / STACKS_FOLDER).exists()
    wait_for(lambda: "watcher-stacks" not in [each.name for each in threading.enumerate()])


def test_forked_children_exit_and_leave_no_word(tmp_path):
    """One that inherited faulthandler's timer would never exit."""
    script = """if True:
        import os, signal, sys, time
        from watcher.callback import _Stacks
        stacks = _Stacks(sys.argv[1])
        stacks.start()
        for end in (sys.exit, lambda: os.kill(os.getpid(), signal.SIGTERM)):
            stacks.arm()
            if (child := os.fork()) == 0:
                end()
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    command = [sys.executable, "-c", script, tmp_path / "0"]
    assert subprocess.check_output(command, timeout=PATIENCE).split() == [b"0", b"-15"]
    assert (tmp_path / "0.sigterm").read_text() == ""


def test_nan_that_no_row_showed_is_found_in_the_final_weights(tmp_path):
    def poison():
        next(trainer.model.parameters()).data[0].fill_(math.nan)

    flags = "--steps 7 --save-strategy no"
    trainer = make_trainer(tmp_path, flags, {7: poison})
    trainer.args.eval_strategy = "no"
    trainer.train()
    checked = watcher("check", tmp_path, "--format", "json")
    (incident,) = map(json.loads, checked.stdout.splitlines())
    assert (incident["rule"], incident["severity"], incident["step"]) == (
        "non_finite",
        "critical",
        7,
    )


def test_an_error_at_a_prompt_that_lives_on_is_recorded(tmp_path, monkeypatch):
    """A notebook shows the error and keeps the process."""
    monkeypatch.setattr(sys, "last_value", None, raising=False)
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    trainer = make_trainer(tmp_path, after_step={3: lambda: {}["label"]})
    try:
        trainer.train()
    except KeyError as error:
        sys.last_value = error
    (failure,) = wait_for(lambda: read_log(tmp_path, "failure"))
    assert (failure["step"], failure["errors"]) == (3, ["KeyError: 'label'"])
    assert json.loads(watcher("why", tmp_path, "--format", "json").stdout)["cause"] == "exception"


def counts(gate):
    for _number in range(1000, 2000):
        gate()


def walks(gate):
    for _example in [{"text": "the same"} for _ in range(9)]:
        gate()


def polls(gate):
    while True:
        _waited = time.monotonic()
        gate()


@pytest.mark.parametrize(("loop", "moves"), [(counts, True), (walks, True), (polls, False)])
def test_a_slow_loop_moves_and_a_wait_does_not(loop, moves):
    from watcher.callback import _Movement

    def sample_six_times():
        for _ in range(6):
            wait_for(lambda: turn.n_waiting)
            found.append(movement.has_moved())
            turn.wait()
        turn.abort()

    found, movement, turn = deque(), _Movement(), threading.Barrier(2)
    threading.Thread(target=sample_six_times).start()
    with pytest.raises(threading.BrokenBarrierError):
        loop(turn.wait)
    assert list(found)[2:] == [moves] * 4


def test_all_that_runs_in_the_job_is_python_3_9():
    package = REPOSITORY / "watcher"
    for file in (package / "callback.py", *package.glob("launcher/injected/*.py")):
        assert ast.parse(file.read_text(), feature_version=(3, 9)).body
