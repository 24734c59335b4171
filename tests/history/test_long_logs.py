"""A long log is read in portions, which must add up to what one read would give."""

import math

import pytest

from tests.support import events
from tests.support.run_folders import (
    Follower,
    append,
    factory_line,
    history,
    put,
    read,
    save,
    steps,
)
from watcher.judging import judge_folder
from watcher.logs.parser import MAX_LINE_BYTES
from watcher.logs.tailer import PORTION_ROWS

LAST = 3 * PORTION_ROWS


def rows(last, first=1, offset=0.0):
    return history(last, every=1, first=first, offset=offset)


def sidecar(run, logged, at):
    append(run / "trainer_log.jsonl", [factory_line(row, total=10**6) for row in logged], at)


def curve(given):
    return [(row.step, row.loss) for row in given]


def expected(logged):
    return [(row["step"], row["loss"]) for row in logged]


def test_no_portion_holds_many_rows(tmp_path):
    sidecar(tmp_path, rows(LAST), 1)
    seen = read(tmp_path)
    assert max(seen.batch_sizes) < 2 * PORTION_ROWS
    assert steps(seen.live_rows) == list(range(1, LAST + 1))


@pytest.mark.parametrize("saved", [0, 100, LAST - 1000])
@pytest.mark.parametrize("resumed", [0, 100, LAST - 1000])
def test_a_late_resume_takes_back_earlier_portions(tmp_path, saved, resumed):
    redone = rows(resumed + 500, resumed + 1, offset=1)
    sidecar(tmp_path, rows(LAST) + redone, 10**6)
    if saved:
        save(tmp_path, rows(saved), at=1)
    follower = Follower(tmp_path)
    seen = follower.look()
    assert curve(follower.history) == expected(rows(resumed) + redone)
    assert steps(seen.checkpoints) == [saved] * (0 < saved <= resumed)


def test_a_long_absence_is_caught_up_with(tmp_path):
    follower = Follower(tmp_path)
    sidecar(tmp_path, rows(10), 1)
    follower.look()
    sidecar(tmp_path, rows(LAST, 11), 2)
    seen = follower.look()
    assert not seen.new_run
    assert steps(seen.live_rows) == list(range(11, LAST + 1))  # and not the first ten again
    sidecar(tmp_path, rows(LAST + 1, LAST + 1), 3)
    assert steps(follower.look().live_rows) == [LAST + 1]
    assert curve(follower.history) == expected(rows(LAST + 1))


def test_two_long_logs_keep_in_step(tmp_path):
    sidecar(tmp_path, rows(LAST), LAST * 10)
    events.write(tmp_path, b"".join(map(events.trainer_row, rows(LAST))), LAST * 10)
    follower = Follower(tmp_path)
    follower.look()
    assert curve(follower.history) == expected(rows(LAST))
    assert {row.grad_norm for row in follower.history} == {0.5}


@pytest.mark.parametrize("resumed", [False, True])
def test_a_fault_in_an_early_portion_counts_unless_it_was_undone(tmp_path, resumed):
    dead = [row | {"loss": math.nan} for row in rows(LAST, 101)]
    sidecar(tmp_path, rows(100) + dead + rows(120, 101) * resumed, 1)
    found = [(each.fault.rule, each.step) for each in judge_folder(str(tmp_path)).incidents]
    assert found == [("non_finite", 101)] * (not resumed)


def test_an_endless_line_is_skipped(tmp_path):
    sidecar(tmp_path, rows(1), 1)
    put(tmp_path / "trainer_log.jsonl", b"x" * (2 * MAX_LINE_BYTES) + b"\n", mode="ab")
    sidecar(tmp_path, rows(2, 2), 2)
    follower = Follower(tmp_path)
    assert "damaged" in follower.look().notes[0]
    assert steps(follower.history) == [1, 2]
