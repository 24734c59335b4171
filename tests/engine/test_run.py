"""A run through resumes and live rows."""

import math

from tests.support.scenario import loss_rows, noisy
from watcher.engine.run import Run
from watcher.history.curves import thin
from watcher.model.codec import pack, unpack
from watcher.model.observation import Observation, Rewind
from watcher.rules.base import Context

SPIKE = loss_rows([*noisy(1.0, 40), 5.0, *noisy(1.0, 40, seed=1)])


def observe(run, at, **found):
    rows = found.get("live_rows") or found["rows"]
    run.observe(Observation(step=rows[-1].step, progress_at=at, **found), Context(), at)
    return [(entry.id, entry.incident.step, bool(entry.dropped)) for entry in run.ledger.entries]


def test_a_resume_that_keeps_an_old_incident_does_not_make_it_new():
    run = Run(path="/gpt", name="gpt")
    first = observe(run, 1, rows=SPIKE)
    assert observe(run, 2, rows=SPIKE[:70], rewind=Rewind.EVERYTHING) == first == [(1, 410, False)]


def test_a_fault_that_returns_after_a_rollback_is_new():
    run = Run(path="/gpt", name="gpt")
    observe(run, 1, rows=SPIKE)
    observe(run, 2, rows=SPIKE[:30], rewind=Rewind.EVERYTHING)
    assert observe(run, 3, rows=SPIKE[30:]) == [(1, 410, True), (2, 410, False)]


def test_a_resume_is_followed_though_the_file_clock_was_set_back():
    run = Run(path="/gpt", name="gpt")
    observe(run, 1000, rows=loss_rows(noisy(1.0, 200)))
    observe(run, 10, rows=SPIKE[:30], rewind=Rewind.EVERYTHING)
    assert observe(run, 20, rows=SPIKE[30:]) == [(1, 410, False)]


def test_live_rows_that_come_again_in_a_checkpoint_count_once():
    run = Run(path="/gpt", name="gpt")
    observe(run, 1, rows=SPIKE[:30], live_rows=SPIKE[30:50])
    assert observe(run, 2, rows=SPIKE[30:], rewind=Rewind.LIVE_ROWS) == [(1, 410, False)]
    assert len(run.history().curves.named["loss"].overview) == len(SPIKE)


def test_what_is_stored_does_not_grow_with_the_history():
    run, sizes = Run(path="/\udcff", name="gpt"), []
    losses = [5.0 if n % 300 == 299 else loss for n, loss in enumerate(noisy(1.0, 120_000))]
    rows = loss_rows(losses)
    for start in range(0, len(rows), 20_000):
        observe(run, start + 1, rows=rows[start : start + 20_000])
        for entry in run.ledger.entries:
            entry.done = not entry.incident.is_open
        run.ledger.prune()
        sizes.append(len(pack(run)))
    assert run.ledger.next_id > 300
    assert sizes[-1] < 1.2 * sizes[1]
    assert unpack(pack(run), Run).path == run.path


def test_thinning_keeps_spikes_dips_and_nan():
    points = [(step, 1.0) for step in range(100_000)]
    points[123], points[45_678], points[90_001] = (123, 9.0), (45_678, 0.1), (90_001, math.nan)
    kept = [step for step, _ in thin(points, 100)]
    assert {0, 123, 45_678, 90_001, 99_999} <= set(kept)
    assert len(kept) <= 302
