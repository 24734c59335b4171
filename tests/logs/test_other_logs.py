"""JSON Lines and CSV from trainers other than Hugging Face's."""

import math

import pytest
from msgspec.structs import replace

from tests.support.run_folders import (
    T0,
    Follower,
    Rewind,
    append,
    factory_line,
    history,
    put,
    read,
    read_run,
    save,
    steps,
)
from watcher.model.job import Failure
from watcher.model.snapshot import Ending
from watcher.scan.discovery import find_targets


def read_lines(tmp_path, lines, **keys):
    (files,) = find_targets(str(append(tmp_path / "metrics.jsonl", lines, 1)))
    return read_run(replace(files, keys=tuple(keys.items())), None)[0]


def curve(seen):
    return [(row.step, row.loss) for row in seen.live_rows]


@pytest.mark.parametrize(
    "line",
    [
        lambda step, loss: {"iteration": f"{step}/200", "loss": loss},
        lambda step, loss: {"iter": step, "Training Loss": str(loss)},
        lambda step, loss: {"step": step, "data": {"actor/pg_loss": loss, "actor/kl_loss": 7}},
        lambda step, loss: {"_step": step, "train": {"loss": loss}},
        lambda step, loss: {"step": 0, "global_step": step, "loss": [loss]},
        lambda step, loss: {"loss": loss},
    ],
)
def test_ways_to_write_a_step_and_a_loss(tmp_path, line):
    assert curve(read_lines(tmp_path, [line(1, 3.0), line(2, 2.0)])) == [(1, 3), (2, 2)]


def test_keys_name_what_no_table_knows(tmp_path):
    lines = [{"n": 5, "step": 1, "loss": 9, "xent": 2, "g": 3}, {"n": 5, "held out": 4, "loss": 9}]
    seen = read_lines(tmp_path, lines, step="n", loss="xent", grad_norm="g", eval_loss="held out")
    assert [(row.step, row.loss, row.grad_norm, row.evals) for row in seen.live_rows] == [
        (5, 2, 3, None),
        (5, None, None, {"eval_loss": 4}),
    ]


def test_a_key_that_is_never_logged_is_pointed_out(tmp_path):
    seen = read_lines(tmp_path, history(10), loss="xnet")
    assert seen.notes == ["metrics.jsonl has no xnet, so loss is used"]


def test_with_no_known_loss_the_keys_and_the_setting_are_named(tmp_path):
    seen = read_lines(tmp_path, [{"step": 1, "acc": 0.5, "ctc_loss": 2.0}])
    assert "(step, acc, ctc_loss)" in seen.no_loss
    assert '`keys: {loss: "ctc_loss"}`' in seen.no_loss
    assert (seen.problem, seen.step) == (None, 1)


def test_a_step_that_counts_within_an_epoch_is_no_restart(tmp_path):
    lines = [{"epoch": epoch, "step": step, "loss": 1.0} for epoch in (0, 1, 2) for step in (5, 10)]
    assert steps(read_lines(tmp_path, lines).live_rows) == [5, 10, 15, 20, 25, 30]


def test_several_losses_at_one_step_are_no_restart(tmp_path):
    lines = [{"step": step, "loss": loss} for step in (1, 2) for loss in (3.0, 4.0)]
    assert steps(read_lines(tmp_path, lines).live_rows) == [1, 1, 2, 2]


def test_a_row_that_counts_something_else_does_not_move_the_run(tmp_path):
    seen = read_lines(tmp_path, [*history(20), {"step": 64_000, "wait": 1}, *history(30, first=30)])
    assert steps(seen.live_rows) == [10, 20, 20, 30]


@pytest.mark.parametrize("dates", [(T0, T0 + 60), ("2026-01-01T10:00:00Z", "2026-01-01 10:01:00")])
def test_dates_are_a_clock(tmp_path, dates):
    lines = [{"step": step, "loss": 1, "timestamp": date} for step, date in enumerate(dates)]
    assert [row.seconds for row in read_lines(tmp_path, lines).live_rows] == [0, 60]


@pytest.mark.parametrize(
    ("total", "ending", "unclear"),
    [
        (lambda step: 30, Ending.FINISHED, False),
        (lambda step: 35, None, True),
        (lambda step: 900, None, False),
        (lambda step: step, None, True),
        (lambda step: None, None, True),
    ],
)
def test_only_a_stated_total_shows_an_end_or_its_lack(tmp_path, total, ending, unclear):
    seen = read_lines(tmp_path, [row | {"total_steps": total(row["step"])} for row in history(30)])
    assert (seen.ending, bool(seen.end_unclear)) == (ending, unclear)


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("logging.jsonl", lambda row: {"iteration": f"{row['step']}/300", "loss": row["loss"]}),
        ("trainer_log.jsonl", lambda row: factory_line(row) | {"reward": 1.0}),
    ],
)
def test_saves_of_trainers_that_write_no_state_file(tmp_path, name, line):
    append(tmp_path / name, map(line, history(50)), 500)
    put(tmp_path / "checkpoint-50/model.safetensors", at=501)
    assert (read(tmp_path).problem, read(tmp_path).checkpoints) == (None, [])
    append(tmp_path / name, map(line, history(60, first=60)), 600)
    assert (read(tmp_path).problem, steps(read(tmp_path).checkpoints)) == (None, [50])


def test_a_scripts_own_loss_never_unseats_the_checkpoints(tmp_path):
    follower = Follower(tmp_path)
    save(tmp_path, history(50))
    for row in history(70, offset=1):
        append(tmp_path / "logging.jsonl", [row], 9000 + row["step"])
        seen = follower.look()
    assert (steps(seen.checkpoints), seen.step, seen.rewind) == ([50], 50, Rewind.NOTHING)


@pytest.mark.parametrize("clean", [False, True])
def test_ms_swift_writes_its_last_line_after_a_crash_too(tmp_path, clean):
    lines = [{"loss": 2.0, "global_step/max_steps": "25/100"}]
    lines += [{"train_runtime": 9, "train_loss": 2.0, "global_step/max_steps": "25/100"}] * clean
    path = append(tmp_path / "logging.jsonl", [*lines, {"global_step": 25, "log_history": []}], 1)
    seen = read(tmp_path)
    outcome = (Ending.STOPPED_EARLY, None) if clean else (None, Failure("exception"))
    assert (seen.ending, seen.failure) == outcome
    append(path, [{"loss": 1.0, "global_step/max_steps": "30/100"}], 2)
    assert (read(tmp_path).ending, read(tmp_path).failure) == (None, None)


@pytest.mark.parametrize(
    "text",
    [
        "step,loss\n10,2.5\n1000,nan\n",
        "\ufeffStep , Train Loss\r\n10 , 2.5\r\n\r\n1000 , NaN\r\n,\r\n",
        "sep=;\nstep;loss;note\n10;2,5;a\n1.000;nan;b\n",
        "step\tloss\n10\t2,5\n1000\tnan\n",
        '"step","loss"\n"10","2.5"\n"1,000","nan"\n',
        "My run, second try\n# lr 1e-4\n,step,loss\n0,10,2.5\n1,1000,nan\n",
        "# step,loss\n10,\uff12\uff0e\uff15\n1000,nan\n",
        "acc,step,loss\n#DIV/0!,10,2.5\n#N/A,1000,nan\n",
        "step,loss\n10,2.5\nloss,lr,step\nnan,0.1,1000\n",
        "step,loss\n10,\"tensor(2.5, device='cuda:0')\"\n1000.0,tensor(nan)\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_csv_as_people_save_it(tmp_path, text, encoding):
    seen = read(put(tmp_path / "mine.csv", text.encode(encoding)))
    assert (repr(curve(seen)), seen.notes) == (repr([(10, 2.5), (1000, math.nan)]), [])


def test_kerass_csv_counts_epochs(tmp_path):
    seen = read(put(tmp_path / "history.csv", "epoch,loss,val_loss\n0,3,4\n1,2,5\n"))
    assert (curve(seen), seen.live_rows[1].evals) == ([(0, 3), (1, 2)], {"val_loss": 5})


def test_half_a_csv_line_waits_unless_the_file_is_at_rest(tmp_path):
    (files,) = find_targets(str(put(tmp_path / "mine.csv", "step,loss\n1,2.5\n2,2")))
    assert steps(read_run(files, None)[0].live_rows) == [1]
    assert steps(read_run(files, None, at_rest=True)[0].live_rows) == [1, 2]


def test_lightning_rewrites_its_csv_for_a_new_column(tmp_path):
    follower = Follower(tmp_path)
    put(tmp_path / "metrics.csv", "epoch,step,train_loss_step\n0,49,3\n0,99,2\n", at=1)
    follower.look()
    header = "epoch,step,train_loss_epoch,train_loss_step,val_loss_epoch,val_loss_step\n"
    rows = "0,49,,3,,\n0,99,,2,,\n,0,,,,7\n,1,,,,5\n0,120,,,6,\n0,120,2.5,,,\n1,149,,1,,\n"
    put(tmp_path / "metrics.csv", header + rows, at=2)
    assert not follower.look().new_run
    assert [(row.step, row.loss, row.evals) for row in follower.history] == [
        *((49, 3, None), (99, 2, None), (120, None, {"val_loss_epoch": 6})),
        *((120, None, None), (149, 1, None)),
    ]


def test_a_csv_that_is_caught_half_rewritten_is_no_resume(tmp_path):
    follower = Follower(tmp_path)
    path = put(tmp_path / "metrics.csv", "step,loss\n1,3\n2,2\n3,1\n", at=1)
    follower.look()
    put(path, "step,loss\n1,3\n")
    seen = follower.look()
    assert (seen.rewind, seen.step, bool(seen.look_again_in)) == (Rewind.NOTHING, 3, True)
    put(path, "step,loss\n1,3\n", at=2)
    assert follower.look().step == 1
