"""TensorBoard's event files, alone and beside Trainer's checkpoints."""

import math
import subprocess
import sys

import pytest

from tests.support import events
from tests.support.run_folders import (
    Follower,
    Rewind,
    append,
    event,
    history,
    logged,
    put,
    read,
    save,
    steps,
)
from watcher.files.run_files import File, stamp_of
from watcher.logs.grouping import lone_log
from watcher.model.rows import GIB
from watcher.model.snapshot import CALLBACK_LOG, Ending, SaveSchedule

SUMMARY = {"train_runtime": 9.0, "train_samples_per_second": 1.0, "train_loss": 2.0}


def trainer(run, rows, launch=0, at=None, head=b""):
    content = head + b"".join(events.trainer_row(row, launch + row["step"] * 10) for row in rows)
    at = launch + rows[-1]["step"] * 10 if at is None else at
    return events.write(run / "runs" / f"Dec25_{launch // 1000:02}-00-00_node", content, at, launch)


def losses(rows):
    return [(row.step, pytest.approx(row.loss)) for row in rows if row.loss is not None]


def expected(rows):
    return [(row["step"], row["loss"]) for row in rows if "loss" in row]


def test_trainers_rows_get_their_own_names_back_and_a_clock(tmp_path):
    rows = [*history(20), {"step": 20, "eval_loss": 0.5, "eval_runtime": 2.0}]
    trainer(tmp_path, rows, head=events.arguments(save_strategy="no", save_total_limit=2))
    seen = read(tmp_path)
    assert [(row.step, row.grad_norm, row.evals, row.seconds) for row in seen.live_rows] == [
        (10, 0.5, None, 100),
        (20, 0.5, None, 200),
        (20, None, {"eval_loss": 0.5}, 200),
    ]
    assert (seen.max_steps, seen.schedule) == (300, SaveSchedule("no", 2))
    assert (seen.ending, seen.end_unclear, seen.live_log) == (None, None, True)


@pytest.mark.parametrize(
    ("arguments", "ending", "max_steps"),
    [
        ({"max_steps": 128}, Ending.FINISHED, 128),
        ({"max_steps": 300}, Ending.STOPPED_EARLY, 300),
        ({"max_steps": -1, "num_train_epochs": 1}, Ending.FINISHED, 128),
        ({"max_steps": -1, "num_train_epochs": 3}, Ending.STOPPED_EARLY, 384),
    ],
)
def test_trainers_summary_is_an_end_and_no_loss(tmp_path, arguments, ending, max_steps):
    rows = [*history(120), {"step": 128, "eval_loss": 0.5}, {"step": 128, **SUMMARY}]
    trainer(tmp_path, rows, head=events.arguments(**arguments))
    seen = read(tmp_path)
    assert (seen.ending, seen.max_steps, seen.end_unclear) == (ending, max_steps, None)
    assert losses(seen.live_rows) == expected(rows)


def test_a_row_in_events_and_in_a_checkpoint_is_given_once(tmp_path):
    follower, rows = Follower(tmp_path), [*history(50), {"step": 50, "eval_loss": 0.1}]
    trainer(tmp_path, rows + history(70, first=60), head=events.arguments())
    follower.look()
    save(tmp_path, rows)
    assert follower.look().rewind is Rewind.LIVE_ROWS
    assert [row.loss for row in follower.rows] == [row.get("loss") for row in rows]
    assert (follower.rows[-1].evals, follower.rows[0].seconds) == ({"eval_loss": 0.1}, 100)
    assert steps(follower.live_rows) == [60, 70]


def test_a_resume_starts_another_file_and_redoes_later_steps(tmp_path):
    follower = Follower(tmp_path)
    trainer(tmp_path, history(90), head=events.arguments())
    save(tmp_path, history(50))
    follower.look()
    events.write(tmp_path / "runs/Dec25_05-00-00_node", events.arguments(5000), 5000, 5000)
    assert follower.look().step == 90
    redone = history(70, first=60, offset=1)
    trainer(tmp_path, redone, launch=5000)
    seen = follower.look()
    assert (seen.step, seen.new_run, steps(seen.checkpoints)) == (70, False, [50])
    assert losses(follower.history) == expected(history(50) + redone)


def test_an_evaluation_before_a_resume_is_not_of_the_step_that_was_reached(tmp_path):
    trainer(tmp_path, history(50), head=events.arguments())
    untrained = events.trainer_row({"step": 0, "eval_loss": 9.0}, 5000)
    trainer(tmp_path, history(70, first=60), launch=5000, head=untrained + events.arguments(5000))
    assert steps(read(tmp_path).live_rows) == list(range(10, 71, 10))


def test_an_evaluation_after_the_end_has_a_file_of_its_own(tmp_path):
    path = trainer(tmp_path, [*history(300), {"step": 300, **SUMMARY}], head=events.arguments())
    last = {"step": 300, "eval_loss": 0.25, "eval_runtime": 1.0}
    events.write(path.parent, events.trainer_row(last, 3100), 3100, created=3100)
    seen = read(tmp_path)
    assert (seen.ending, seen.live_rows[-1].evals) == (Ending.FINISHED, {"eval_loss": 0.25})


def test_events_beside_the_callback_add_only_what_it_lacks(tmp_path):
    append(tmp_path / CALLBACK_LOG, [event("start", 0, 0), *map(logged, history(30))], 300)
    path = trainer(tmp_path, history(30), head=events.arguments(save_strategy="no"))
    events.write(path.parent, events.scalars(20, {"my/own": 4.0}), 300, created=1)
    seen = read(tmp_path)
    assert [(row.step, row.values.get("my/own")) for row in seen.live_rows if row.loss is None] == [
        (20, 4)
    ]
    assert (losses(seen.live_rows), seen.process.pid) == (expected(history(30)), 7)
    assert seen.schedule.save_strategy == "no"


def test_steps_that_restart_within_a_file(tmp_path):
    curve = [(1, 5.0), (2, 4.0), (3, 9.0), (2, 3.0)]
    events.write(tmp_path, b"".join(events.scalars(at, {"loss": x}) for at, x in curve), 40)
    assert losses(read(tmp_path).live_rows) == [(1, 5), (2, 3)]


def test_keras_has_one_tag_in_two_folders(tmp_path):
    follower = Follower(tmp_path)
    for epoch in range(3):
        at = epoch * 10
        events.write(tmp_path / "train", events.tensor(epoch, "epoch_loss", 4 - epoch, at), at)
        follower.look()
        twin = events.tensor(250 * (epoch + 1), "evaluation_loss_vs_iterations", 1, at)
        events.write(tmp_path / "validation", twin + events.tensor(epoch, "epoch_loss", 8, at), at)
        follower.look()
    for rows in (follower.history, read(tmp_path).live_rows):
        assert [(row.step, row.loss or row.evals["validation/epoch_loss"]) for row in rows] == [
            *((0, 4), (0, 8), (1, 3), (1, 8), (2, 2), (2, 8))
        ]


@pytest.mark.parametrize(
    ("figures", "decoys"),
    [
        ({"lm loss": 2.0, "grad-norm": 3.0, "loss-scale": 8.0}, {"lm loss vs samples": 2.0}),
        ({"loss_metrics/global_avg_loss": 2.0, "grad_norm": 3.0}, {}),
        ({"actor/kl_loss": 1.0, "actor/pg_loss": 2.0, "actor/grad_norm": 3.0}, {}),
        ({"train_loss_step": 2.0, "grad_2.0_norm_total": 3.0}, {"val_loss_step": 1.0}),
    ],
)
def test_other_trainers_keys(tmp_path, figures, decoys):
    content = [events.scalars(step, figures) + events.scalars(step * 32, decoys) for step in (1, 2)]
    events.write(tmp_path, b"".join(content), 20)
    seen = read(tmp_path)
    assert [(row.step, row.loss, row.grad_norm) for row in seen.live_rows] == [(1, 2, 3), (2, 2, 3)]
    assert seen.end_unclear


def test_torchtitans_share_of_memory_gives_the_capacity(tmp_path):
    figures = {"loss": 1.0, "memory/max_reserved(GiB)": 60.0, "memory/max_reserved(%)": 75.0}
    events.write(tmp_path, events.scalars(1, figures), 10)
    (reading,) = read(tmp_path).live_rows[0].memory
    assert (reading.used, reading.capacity) == (60 * GIB, 80 * GIB)


@pytest.mark.parametrize("size", [100, 200_000, 3_000_000])
def test_images_are_skipped_even_while_half_written(tmp_path, size):
    follower, picture = Follower(tmp_path), events.image(1, size)
    events.write(tmp_path, events.scalars(1, {"loss": 2.0}) + picture[: size // 2], 10)
    follower.look()
    events.write(tmp_path, picture[size // 2 :] + events.scalars(2, {"loss": math.nan}), 20)
    seen = follower.look()
    assert ([repr(row.loss) for row in follower.history], seen.notes) == (["2.0", "nan"], [])


def test_zeros_that_shared_storage_shows_first_are_waited_out(tmp_path):
    follower, second = Follower(tmp_path), events.scalars(2, {"loss": 1.0})
    path = events.write(tmp_path, events.scalars(1, {"loss": 2.0}), 10)
    first = path.read_bytes()
    for at, rest in enumerate([bytes(len(second)), second[:20].ljust(len(second), b"\0"), second]):
        put(path, first + rest, at=20 + at)
        assert follower.look().notes == []
    assert steps(follower.history) == [1, 2]


def test_a_file_with_no_scalars_is_no_problem(tmp_path):
    path = events.write(tmp_path / "lightning_logs/version_0", b"", 0)
    for content in (path.read_bytes(), b""):
        seen = read(put(path, content).parent)
        assert (seen.problem, seen.step, bool(seen.end_unclear)) == (None, 0, True)


def head_of(path):
    log = lone_log(File(str(path), stamp_of(path)), ())
    return log.format.read_head(log, 0)


def test_the_output_folder_is_read_from_the_arguments(tmp_path):
    path = events.write(tmp_path / "a", events.arguments(output_dir="../out"), 0)
    assert head_of(path).output_dir == "../out"
    assert head_of(events.write(tmp_path / "b", b"", 0)).may_become_log


def test_protobuf_loads_only_for_an_event_file(tmp_path):
    save(tmp_path, history(50))
    script = (
        "import sys; from watcher.cli.main import main; main(['check', sys.argv[1]]);"
        " sys.exit(any(name.startswith('google') for name in sys.modules))"
    )
    command = [sys.executable, "-c", script, str(tmp_path)]
    assert subprocess.run(command, capture_output=True, check=False).returncode == 0
