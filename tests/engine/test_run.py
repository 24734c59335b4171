"""A run through resumes and live rows."""

import math
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.support.run_folders import append, factory_line, save
from tests.support.scenario import noisy
from tests.support.stepping import advance
from watcher.engine.run import Run
from watcher.history.curves import thin
from watcher.history.read import read
from watcher.model.codec import pack, unpack
from watcher.scan.discovery import find_targets
from watcher.settings import Watch


def logged(losses):
    return [{"step": 10 * n, "loss": loss} for n, loss in enumerate(losses, 1)]


SPIKE = logged([*noisy(1.0, 40), 5.0, *noisy(1.0, 40, seed=1)])


@pytest.fixture
def run(tmp_path):
    return Run(path=str(tmp_path), name="gpt")


def look(run):
    (files,) = find_targets(run.path)
    advance(run, 1.0, snapshot=read(files, Watch(path="/"), run.seen))
    return [(entry.id, entry.incident.step, bool(entry.dropped)) for entry in run.ledger.entries]


def saved(run, rows, at):
    """Replace the run's checkpoints with one of these rows, and look."""
    for old in Path(run.path).glob("checkpoint-*"):
        shutil.rmtree(old)
    save(Path(run.path), rows, at, max_steps=10**6)
    return look(run)


def test_a_resume_that_keeps_an_old_incident_does_not_make_it_new(run):
    first = saved(run, SPIKE, 1)
    assert saved(run, SPIKE[:70], 2) == first == [(1, 410, False)]


def test_a_fault_that_returns_after_a_rollback_is_new(run):
    saved(run, SPIKE, 1)
    saved(run, SPIKE[:30], 2)
    assert saved(run, SPIKE, 3) == [(1, 410, True), (2, 410, False)]


def test_a_resume_is_followed_though_the_file_clock_was_set_back(run):
    saved(run, logged(noisy(1.0, 200)), 1000)
    saved(run, SPIKE[:30], 10)
    assert saved(run, SPIKE, 20) == [(1, 410, False)]


def test_live_rows_that_come_again_in_a_checkpoint_count_once(run, tmp_path):
    append(
        tmp_path / "trainer_log.jsonl", [factory_line(row, total=10**6) for row in SPIKE[:50]], 5
    )
    saved(run, SPIKE[:30], 3)
    assert run.seen.step == 500
    assert saved(run, SPIKE, 9) == [(1, 410, False)]
    assert len(run.findings().curves.named["loss"].overview) == len(SPIKE)


def test_stepping_on_the_same_snapshot_again_changes_nothing(run):
    saved(run, SPIKE, 1)
    saved(run, SPIKE[:45], 2)
    before = pack(run.ledger)
    effects = advance(run, 1.0, snapshot=run.seen)
    assert (pack(run.ledger), effects.notices, effects.actions) == (before, [], [])


def test_a_cache_that_does_not_decode_is_read_again_and_repeats_nothing(run, tmp_path):
    saved(run, SPIKE[:70], 1)
    run.seen.cache = replace(run.seen.cache, history=pack(["of another shape"]))
    assert saved(run, SPIKE, 2) == [(1, 410, False)]
    assert len(run.findings().curves.named["loss"].overview) == len(SPIKE)


def test_what_is_stored_does_not_grow_with_the_history(run, tmp_path):
    sizes, run.name = [], "\udcff"
    rows = logged(5.0 if n % 80 == 79 else loss for n, loss in enumerate(noisy(1.0, 30_000)))
    for start in range(0, len(rows), 5000):
        lines = [factory_line(row, total=10**7) for row in rows[start : start + 5000]]
        append(tmp_path / "trainer_log.jsonl", lines, start + 1)
        look(run)
        run.ledger.prune()
        sizes.append(len(run.seen.cache.history) + len(pack(run.ledger)))
    assert run.ledger.next_id > 300
    assert sizes[-1] < 1.2 * sizes[1]
    assert unpack(pack(run), Run).name == run.name


def test_thinning_keeps_spikes_dips_and_nan():
    points = [(step, 1.0) for step in range(100_000)]
    points[123], points[45_678], points[90_001] = (123, 9.0), (45_678, 0.1), (90_001, math.nan)
    kept, _ = thin(*map(list, zip(*points, strict=True)), 100)
    assert {0, 123, 45_678, 90_001, 99_999} <= set(kept)
    assert len(kept) <= 302
