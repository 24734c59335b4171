"""Stalls, with the time as an argument."""

import pytest

from tests.support.stepping import advance, observe
from watcher.engine.run import Run
from watcher.jobs.state import JobEvidence, job_state
from watcher.model.snapshot import Checkpoint, Ending, Judgement, Process, Snapshot
from watcher.rules.catalog import Rules
from watcher.rules.stall_timer import StallSettings

MINUTE, HOUR, DAY = 60, 3600, 86400
START = 1_000_000


def saved_at(*minutes, **more):
    """A run, seen just after the last of its saves. Returns it with that time."""
    saves = [Checkpoint(f"c{n}", n * 100, START + at * MINUTE) for n, at in enumerate(minutes, 1)]
    run, now = Run(path="/runs/gpt", name="gpt"), saves[-1].written_at
    observe(run, now, step=saves[-1].step, checkpoints=saves, progress_at=now, **more)
    return run, now


def job_of(seen, alive):
    return job_state(JobEvidence(seen=seen, process_alive=alive))


def stalls(run, at, after=None, **options):
    advance(run, at, Rules(stall=StallSettings(after=after)), looked_at=at, **options)
    return run.stalled is not None


@pytest.mark.parametrize(
    ("saves", "more", "limit"),
    [
        pytest.param((0, 1, 2), {}, 15 * MINUTE, id="the floor"),
        pytest.param((0, 120, 240), {}, 6 * HOUR, id="three missed saves"),
        pytest.param((0, 10, 20, 900, 910), {}, 30 * MINUTE, id="downtime is not rhythm"),
        pytest.param((0, 10, 2890), {}, 30 * MINUTE, id="nor is it after one gap"),
        pytest.param((0, 1, 2, 3, 123, 243), {}, 6 * HOUR, id="two long gaps are a new rhythm"),
        pytest.param((0, 0.001, 0.002), {}, 12 * HOUR, id="a copy has no rhythm"),
        pytest.param((0,), {}, 12 * HOUR, id="no rhythm yet"),
        pytest.param(
            (0, 10),
            {"judgement": Judgement(longest_eval=57 * MINUTE)},
            144 * MINUTE,
            id="room for a long evaluation",
        ),
        pytest.param((0,), {"live_log": True}, HOUR, id="a sidecar before its first evaluation"),
    ],
)
def test_the_limit_comes_from_the_runs_own_rhythm(saves, more, limit):
    run, now = saved_at(*saves, **more)
    assert not stalls(run, now + limit - 1)
    assert stalls(run, now + limit + 1)


def test_after_replaces_the_rhythm():
    run, now = saved_at(0, 120)
    assert stalls(run, now + 61, after=60)


@pytest.mark.parametrize("ending", [Ending.FINISHED, Ending.STOPPED_EARLY])
def test_a_run_that_ended_never_stalls(ending):
    run, now = saved_at(0, 1, ending=ending)
    assert not stalls(run, now + 99 * DAY)


def test_a_preempted_run_that_is_not_resumed_stalls_and_says_why():
    run, now = saved_at(0, 1, ending=Ending.INTERRUPTED)
    assert stalls(run, now + HOUR)
    assert "has not been resumed" in run.stalled.incident.fault.message


def test_other_files_postpone_a_stall_but_not_for_ever():
    run, start = saved_at(0, 1)
    for hours in range(1, 8):
        now = start + hours * HOUR
        observe(run, now, followed=True, step=200, progress_at=start, activity_at=now)
        assert stalls(run, now) == (hours == 7)


def test_a_file_server_with_a_slow_clock_causes_no_stall():
    run, start = saved_at(0, 1)
    now = start + DAY
    observe(run, now, followed=True, step=300, progress_at=start + 60)
    assert not stalls(run, now + MINUTE)


def test_a_death_is_reported_at_once_and_ends_only_with_progress():
    run, now = saved_at(0, live_log=True, process=Process("node", 42, "a"))
    assert not stalls(run, now + 1, job=job_of(run.seen, True))
    assert stalls(run, now + 2, job=job_of(run.seen, False))
    assert stalls(run, now + 3, job=job_of(run.seen, None))
    observe(
        run, now + 9, followed=True, step=100, progress_at=now + 9, process=Process("node", 43, "b")
    )
    assert not stalls(run, now + 10, job=job_of(run.seen, True))


@pytest.mark.parametrize(("alive", "dormant"), [(True, False), (None, True), (False, True)])
def test_a_long_silent_run_is_old_news_unless_its_process_still_holds_the_gpus(alive, dormant):
    run, now = Run(path="/runs/gpt", name="gpt"), START + DAY
    seen = {
        "step": 100,
        "progress_at": START,
        "live_log": True,
        "process": Process("node", 42, "a"),
    }
    observe(run, now, options={"since": now, "job": job_of(Snapshot(**seen), alive)}, **seen)
    assert run.dormant == dormant


def test_a_run_left_for_days_is_abandoned():
    run, now = saved_at(0, 1)
    assert stalls(run, now + 2 * DAY)
    assert run.active
    assert stalls(run, now + 4 * DAY)
    assert not run.active
