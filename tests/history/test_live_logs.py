import json
import math
import os
from pathlib import Path

import pytest

from tests.support.run_folders import (
    T0,
    Follower,
    Rewind,
    append,
    event,
    factory_line,
    history,
    logged,
    put,
    read,
    save,
    steps,
)
from watcher.model.rows import GIB, Memory
from watcher.model.snapshot import CALLBACK_LOG, Ending, Process


def sidecar(run, rows, at=None, since=0):
    lines = [factory_line(row, (row["step"] - since) * 10) for row in rows]
    return append(run / "trainer_log.jsonl", lines, at or rows[-1]["step"] * 10 - 1)


def callback(run, *events):
    return append(run / CALLBACK_LOG, events, events[-1]["time"] - T0)


def test_format_1_stays_readable():
    seen = read(Path(__file__).with_name("callback_format_1.jsonl"))
    assert [(row.step, row.loss, row.grad_norm, row.seconds) for row in seen.live_rows] == [
        (10, 2.5, 1.0, 10),
        (15, None, None, 40),
        (20, 2.0, math.inf, 50),
        (20, None, None, None),
    ]
    assert seen.live_rows[0].memory == (
        Memory("GPU memory", 1024, 4096),
        Memory("host RAM", 512, None, accelerator=False),
    )
    assert (seen.process, seen.ending) == (Process("node-2", 42, "second"), Ending.STOPPED_EARLY)
    assert (seen.step, seen.max_steps, seen.problem) == (20, 40, None)


def test_a_resume_goes_on_from_a_log_under_the_old_name(tmp_path):
    follower, rows = Follower(tmp_path), history(40)
    append(tmp_path / "watcher_log.jsonl", [event("start", 0, 0), *map(logged, rows[:-1])], 300)
    assert follower.look().process
    resumed = [logged(row, 400 + row["step"], "second") for row in rows if row["step"] > 20]
    callback(tmp_path, event("start", 20, 400, "second"), *resumed)
    for seen in (follower.look(), read(tmp_path)):
        assert (seen.step, seen.process.launch) == (40, "second")
    assert steps(read(tmp_path).live_rows) == [row["step"] for row in rows]


def test_a_newer_format_is_refused_and_checkpoints_still_count(tmp_path):
    save(tmp_path, history(50))
    callback(tmp_path, event("start", 0, 0) | {"v": 2})
    seen = read(tmp_path)
    assert ("upgrade watcher" in seen.problem, seen.step, seen.process) == (True, 50, None)


def test_a_row_that_arrives_twice_has_the_fields_of_both(tmp_path):
    follower = Follower(tmp_path)
    sidecar(tmp_path, history(20))
    seen = follower.look()
    assert (steps(seen.live_rows), seen.live_log, seen.max_steps) == ([10, 20], True, 300)
    sidecar(tmp_path, history(70, first=30))
    seen = follower.look()
    assert (seen.rewind, steps(seen.live_rows)) == (Rewind.NOTHING, [30, 40, 50, 60, 70])
    save(tmp_path, history(50))
    seen = follower.look()
    assert (seen.rewind, steps(seen.live_rows), seen.step) == (Rewind.LIVE_ROWS, [60, 70], 70)
    assert [(row.grad_norm, row.seconds) for row in seen.rows] == [
        (0.5, step * 10) for step in range(10, 51, 10)
    ]


def test_ms_swift_gives_memory_and_time_and_its_end(tmp_path):
    def line(step, **metrics):
        progress = {"global_step/max_steps": f"{step}/20", "elapsed_time": f"1m {step}s"}
        return {**metrics, **progress, "memory(GiB)": 8.0, "train_speed(s/it)": 3.0}

    path = append(tmp_path / "logging.jsonl", [line(10, loss=2.0), line(20, loss=1.0)], 1)
    seen = read(tmp_path)
    assert [(row.seconds, row.memory[0].used) for row in seen.live_rows] == [
        (70, 8 * GIB),
        (80, 8 * GIB),
    ]
    assert seen.ending is None
    append(path, [{"last_model_checkpoint": "x", "global_step": 20, "log_history": []}], 2)
    assert (read(tmp_path).ending, len(read(tmp_path).live_rows)) == (Ending.FINISHED, 2)


def test_the_evaluation_after_training_is_not_a_resume(tmp_path):
    path = sidecar(tmp_path, history(300))
    final = factory_line({"step": 7, "eval_loss": 0.6}, 3100, total=7)
    append(path, [factory_line({"step": 300}), final], 3100)
    seen = read(tmp_path)
    assert (steps(seen.live_rows[-2:]), len(seen.live_rows)) == ([300, 300], 31)
    assert (seen.ending, seen.max_steps) == (Ending.FINISHED, 300)


def test_an_early_line_without_a_metric_is_an_end_only_once_results_follow(tmp_path):
    sidecar(tmp_path, [*history(50), {"step": 50}])
    assert read(tmp_path).ending is None
    put(tmp_path / "train_results.json", b"{}", at=9000)
    assert read(tmp_path).ending is Ending.STOPPED_EARLY


def test_repeated_torn_and_damaged_lines(tmp_path):
    path = sidecar(tmp_path, history(30))
    sidecar(tmp_path, history(10))
    append(path, [factory_line(history(30)[-1], 301)], 301)
    put(path, 'garbage\n\n{"current_steps": 40, "to', mode="ab")
    sidecar(tmp_path, history(50, first=40))
    seen = read(tmp_path)
    assert steps(seen.live_rows) == [10, 20, 30, 40, 50]
    assert seen.notes == ["skipped 2 damaged line(s) of trainer_log.jsonl"]


def test_a_row_from_a_second_rank_changes_nothing(tmp_path):
    follower, path = Follower(tmp_path), sidecar(tmp_path, history(20))
    follower.look()
    append(path, [factory_line(history(20)[-1], 201)], 201)
    seen = follower.look()
    assert (seen.rewind, seen.live_rows) == (Rewind.NOTHING, [])


def test_a_sidecar_row_without_a_step_keeps_the_cadence(tmp_path):
    append(sidecar(tmp_path, history(20)), [{"loss": 1.0}], 300)
    sidecar(tmp_path, history(40, first=40))
    assert steps(read(tmp_path).live_rows) == [10, 20, 30, 40]


@pytest.mark.parametrize("last", [20, 50, 90])
def test_a_log_that_starts_again_is_a_new_run(tmp_path, last):
    follower = Follower(tmp_path)
    path = sidecar(tmp_path, history(50))
    follower.look()
    path.unlink()
    sidecar(tmp_path, history(last, offset=1), at=5000)
    assert follower.look().new_run
    assert [row.loss for row in follower.history] == [r["loss"] for r in history(last, offset=1)]


@pytest.mark.parametrize("offset", [0, 1])
def test_a_resume_in_a_sidecar_drops_checkpoint_rows_past_it(tmp_path, offset):
    sidecar(tmp_path, history(300))
    for step in (100, 200, 300):
        save(tmp_path, history(step))
    follower = Follower(tmp_path)
    assert follower.look().ending is Ending.FINISHED
    sidecar(tmp_path, history(120, first=110, offset=offset), at=5000, since=100)
    for seen in (follower.look(), read(tmp_path)):
        assert (steps(seen.rows)[-1], steps(seen.live_rows), seen.step) == (100, [110, 120], 120)
        assert (steps(seen.checkpoints), seen.ending, seen.new_run) == ([100], None, False)


def test_a_resume_at_the_newest_checkpoint_rewinds_only_live_rows(tmp_path):
    callback(tmp_path, event("start", 0, 0), *map(logged, history(70)), event("end", 70, 701))
    save(tmp_path, history(50))
    follower = Follower(tmp_path)
    assert follower.look().ending is Ending.STOPPED_EARLY
    callback(tmp_path, event("start", 50, 900, "b"))
    seen = follower.look()
    assert (seen.rewind, seen.rows, seen.live_rows) == (Rewind.LIVE_ROWS, [], [])
    assert (seen.step, seen.ending, seen.process.launch) == (50, None, "b")


def test_a_fresh_launch_owes_nothing_to_the_run_before_it(tmp_path):
    save(tmp_path, history(300))
    follower = Follower(tmp_path)
    follower.look()
    put(tmp_path / "model.safetensors", at=9000)
    callback(tmp_path, event("start", 0, 5000))
    seen = follower.look()
    assert (seen.step, seen.ending, seen.checkpoints, follower.history) == (0, None, [], [])
    callback(tmp_path, logged(history(10, offset=1)[0], 5100))
    assert follower.look().new_run


@pytest.mark.parametrize("offset", [0, 1])
def test_a_log_left_by_an_earlier_run_is_ignored(tmp_path, offset):
    callback(tmp_path, event("start", 0, 0), *map(logged, history(300)), event("end", 300, 3001))
    follower = Follower(tmp_path)
    follower.look()
    for step in (50, 100):
        save(tmp_path, history(step, offset=offset), at=5000 + step)
        seen = follower.look()
        assert (seen.step, seen.ending, seen.process, seen.live_log) == (step, None, None, False)
    assert seen.rewind is Rewind.NOTHING
    assert [row.seconds for row in follower.history] == [None] * 10


def test_a_resume_without_the_callback_forgets_its_process(tmp_path):
    callback(tmp_path, event("start", 0, 0), *map(logged, history(60)))
    save(tmp_path, history(100), at=5000)
    seen = read(tmp_path)
    assert (seen.process, seen.live_log, seen.rows[0].seconds) == (None, False, 100)


def test_the_callback_log_leads_while_it_is_written(tmp_path):
    follower = Follower(tmp_path)
    callback(tmp_path, event("start", 0, 0), *map(logged, history(50)))
    sidecar(tmp_path, history(50), at=501)
    assert follower.look().process is not None
    sidecar(tmp_path, history(100, first=60))
    for seen in (follower.look(), read(tmp_path)):
        assert (seen.process, seen.step) == (None, 100)


@pytest.mark.parametrize("sidecar_first", [False, True])
def test_a_sidecar_adds_its_fields_to_the_callbacks_rows(tmp_path, sidecar_first):
    def with_tokens(row):
        line = factory_line(row) | {"total_tokens": row["step"] * 7}
        append(tmp_path / "trainer_log.jsonl", [line], row["step"] * 10)

    follower, rows = Follower(tmp_path), history(60)
    callback(tmp_path, event("start", 0, 0))
    writers = [lambda row: callback(tmp_path, logged(row)), with_tokens]
    for row in rows:
        for write in writers[::-1] if sidecar_first else writers:
            write(row)
            follower.look()
        if row["step"] == 40:
            save(tmp_path, history(40))
    for given in (follower.history, read(tmp_path).rows + read(tmp_path).live_rows):
        assert [row.loss for row in given if row.loss] == [row["loss"] for row in rows]
        assert [row.tokens for row in given if row.tokens] == [row["step"] * 7 for row in rows]
    assert [(row.tokens, row.grad_norm) for row in follower.rows] == [
        (step * 7, 0.5) for step in (10, 20, 30, 40)
    ]


def test_a_log_keyed_by_step_is_read(tmp_path):
    append(tmp_path / "trainer_log.jsonl", history(30), 1)
    assert steps(read(tmp_path).live_rows) == [10, 20, 30]


@pytest.mark.parametrize("key", ["train/loss", "train_loss"])
def test_a_loss_by_another_name_is_the_loss_and_no_ending(tmp_path, key):
    lines = [{"step": 1, key: 2.0}, {"step": 2, key: math.nan}]
    seen = read(append(tmp_path / "metrics.jsonl", lines, 1))
    assert ([repr(row.loss) for row in seen.live_rows], seen.ending) == (["2.0", "nan"], None)


def test_an_average_beside_the_loss_is_no_loss_and_no_ending(tmp_path):
    lines = [{"step": 1, "loss": 2.0}, {"step": 1, "train_loss": 3.0, "val_loss": 4.0}]
    seen = read(append(tmp_path / "metrics.jsonl", lines, 1))
    assert ([row.loss for row in seen.live_rows], seen.ending) == ([2.0, None], None)
    assert seen.live_rows[1].evals == {"val_loss": 4.0}


def test_another_programs_log_is_not_a_history(tmp_path):
    save(tmp_path, history(50))
    append(tmp_path / "logging.jsonl", [{"step": 10, "loss": 77}], 9000)
    seen = read(tmp_path)
    assert (seen.step, seen.problem, seen.live_log, len(seen.notes)) == (50, None, False, 1)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (os.mkfifo, "not a regular file"),
        (Path.touch, "empty"),
        (lambda path: put(path, bytes(range(256))), "binary"),
        (lambda path: put(path, "text\n"), "no complete row"),
    ],
)
def test_a_bad_log_is_named(tmp_path, make, cause):
    make(tmp_path / "logging.jsonl")
    assert cause in read(tmp_path).problem.partition("logging.jsonl: ")[2]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_sidecar_of_any_name_and_encoding(tmp_path, encoding):
    text = "\r\n".join(json.dumps(factory_line(row)) for row in history(30))
    assert steps(read(put(tmp_path / "x.txt", text.encode(encoding))).live_rows) == [10, 20, 30]
