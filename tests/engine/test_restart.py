"""The restart decision, as a table from evidence to a plan or a reason."""

import math
import random

import pytest
from msgspec.structs import replace

from watcher.engine import restart, rises
from watcher.engine.restart import RestartEvidence, ResumeRequest, decide, decide_resume
from watcher.model.incident import Fault, Severity
from watcher.model.job import ON_PURPOSE, Failure, JobState
from watcher.model.restart import (
    Launch,
    Reason,
    Restart,
    RestartPlan,
    RestartPolicy,
    RestartState,
    Rise,
    Setback,
    Trouble,
)
from watcher.model.snapshot import Checkpoint

TWICE = RestartPolicy(restarts=2)
LOWERING = RestartPolicy(restarts=2, lr_scale=0.1)
WORDS = RestartPolicy(restarts=2, resume_with=True)
NAMING = replace(WORDS, names_checkpoint=True)
PLAIN_LOOP = {"resumable": False, "began_at": None}


def setback(trouble=Trouble.DIED, cause=None, onset=173, leeway=10, **more):
    fault = Fault(rule="stall", severity=Severity.CRITICAL, message="", cause=cause)
    return Setback(trouble=trouble, fault=fault, step=onset, onset=onset, leeway=leeway, **more)


def rise(onset=205, height=1.0, recovering=False, lr_scale=1.0):
    shape = Rise(height=height, is_recovering=recovering)
    return setback(Trouble.DIVERGED, onset=onset, rise=shape, lr_scale=lr_scale)


CRASH, HANG = setback(cause="crash"), setback(Trouble.HUNG, "hung")
NAN = setback(Trouble.NON_FINITE)


def checkpoint(step):
    return Checkpoint(f"/run/checkpoint-{step}", step, 0.0) if step else None


def decision(trouble, good=150, over=False, later=False, **launch):
    launch = Launch(**({"policy": TWICE, "resumable": True, "began_at": 0} | launch))
    evidence = RestartEvidence(
        setback=trouble, launch=launch, good=checkpoint(good), has_later=later, training_over=over
    )
    return decide(evidence)


def plan(step=150, **more):
    return RestartPlan(checkpoint=checkpoint(step), **more)


def restarted(trouble, made, **more):
    return Restart(run="/run", at=0, number=1, allowed=2, setback=trouble, plan=made, **more)


def night(*failures, policy=RestartPolicy(restarts=9), **launch):  # noqa: B008
    """Return the decisions, up to the first reason, if each launch ends in the next failure."""
    earlier, decisions = (), []
    for trouble, good in failures:
        used = sum(not each.plan.restores_rate for each in earlier)
        past = {"earlier": earlier, "restarts_used": used}
        decisions.append(decision(trouble, good, policy=policy, **past, **launch))
        if isinstance(decisions[-1], Reason):
            break
        earlier += (restarted(trouble, decisions[-1]),)
    return decisions


@pytest.mark.parametrize(
    ("trouble", "evidence", "expected"),
    [
        (CRASH, {}, plan()),
        (NAN, {"running": True}, plan()),
        (CRASH, {"keeps_its_best": True}, Reason.WOULD_LOSE_BEST),
        (CRASH, {"keeps_its_best": True, "policy": WORDS}, plan()),
        (NAN, {"policy": LOWERING, "compares_rates": True}, plan()),
        (CRASH, {"policy": RestartPolicy()}, Reason.NOT_ASKED),
        # A relaunch destroys no work.
        (CRASH, {"good": 0}, plan(0)),
        (CRASH, {"good": 0, "other_work": True}, Reason.WOULD_OVERWRITE),
        (CRASH, {"good": 0, **PLAIN_LOOP}, Reason.CANNOT_RESUME),
        (CRASH, {"resumable": False}, Reason.CANNOT_RESUME),
        (CRASH, {"good": 0, **PLAIN_LOOP, "only_loading": True}, plan(0)),
        (CRASH, {"good": 0, **PLAIN_LOOP, "policy": WORDS}, plan(0, by_words=True)),
        (CRASH, {"good": 0, **PLAIN_LOOP, "policy": NAMING}, Reason.NO_CHECKPOINT_TO_NAME),
        (CRASH, {**PLAIN_LOOP, "policy": NAMING}, plan(by_words=True)),
        (NAN, {"good": 0, **PLAIN_LOOP, "policy": WORDS}, Reason.NO_CHECKPOINT_TO_NAME),
        (NAN, {**PLAIN_LOOP, "policy": WORDS}, plan(by_words=True)),
        (NAN, {**PLAIN_LOOP, "policy": WORDS, "later": True}, Reason.WOULD_RESUME_HARM),
        (NAN, {**PLAIN_LOOP, "policy": NAMING, "later": True}, plan(by_words=True)),
        (rise(), {**PLAIN_LOOP, "policy": NAMING}, Reason.WOULD_DIVERGE_AGAIN),
        # A plan reaches no other run.
        (CRASH, {"moved_on": True}, Reason.MOVED_ON),
        (CRASH, {"plan_refused": True}, Reason.PLAN_REFUSED),
        (CRASH, {"several_nodes": True}, Reason.SEVERAL_NODES),
        (CRASH, {"unsaved_stage": True}, Reason.EARLIER_TRAINING),
        (NAN, {"in_sweep": True}, Reason.TRIAL),
        (CRASH, {"in_sweep": True}, plan()),
        (NAN, {"is_trial": True, "running": True}, Reason.TRIAL),
        # Only a job with no sign of life is hung.
        (HANG, {"running": True}, Reason.SHOWS_LIFE),
        (HANG, {"running": True, "life": "fading"}, Reason.UNDECIDED),
        (HANG, {"running": True, "life": "none"}, plan()),
        (CRASH, {"running": True}, Reason.SHOWS_LIFE),
        # A healthy rise is left to recover.
        (rise(recovering=True), {"policy": LOWERING}, Reason.RECOVERING),
        (rise(), {"policy": LOWERING}, plan(lr_scale=0.1)),
        (rise(), {"good": 0}, Reason.WOULD_DIVERGE_AGAIN),
        (rise(), {"good": 0, "policy": LOWERING}, plan(0, lr_scale=0.1)),
        # What ended on purpose stays ended.
        *((setback(cause=cause), {}, Reason.ON_PURPOSE) for cause in ON_PURPOSE),
        (NAN, {"on_purpose": True}, Reason.ON_PURPOSE),
        (CRASH, {"over": True}, Reason.TRAINING_OVER),
        (NAN, {"over": True}, plan()),
        # Only harm to the weights lowers the rate, and a cut stays.
        (replace(NAN, lr_scale=0.5), {"policy": LOWERING}, plan(lr_scale=0.05)),
        (replace(CRASH, lr_scale=0.5), {"policy": LOWERING}, plan(lr_scale=0.5)),
        (CRASH, {"earlier": (restarted(CRASH, plan(), state=RestartState.FAILED),)}, Reason.FAILED),
    ],
)
def test_one_setback(trouble, evidence, expected):
    assert decision(trouble, **evidence) == expected


@pytest.mark.parametrize(
    ("failures", "restarts"),
    [
        ([(CRASH, 150)] * 9, 2),
        ([(CRASH, step) for step in (50, 100, 150, 200)], 4),
        ([(CRASH, step) for step in (50, 50, 100, 100, 150)], 5),
        ([(CRASH, step) for step in (150, 100, 150, 100)], 2),
        ([(CRASH, 150), (HANG, 150), (NAN, 150)], 3),
        ([(CRASH, 150), (HANG, 150)] * 5, 4),
        ([(NAN, 150), (rise(), 150), (rise(onset=250), 150)], 2),
    ],
)
def test_it_gives_up_on_a_cause_that_returns_with_no_progress(failures, restarts):
    assert sum(isinstance(each, RestartPlan) for each in night(*failures)) == restarts


@pytest.mark.parametrize("restarts", [1, 2])
def test_the_budget_holds_despite_progress(restarts):
    decisions = night(*((CRASH, n) for n in range(1, 9)), policy=RestartPolicy(restarts=restarts))
    assert (len(decisions), decisions[-1]) == (restarts + 1, Reason.USED_UP)


def test_the_same_rise_at_a_lower_rate_gets_its_rate_back_even_with_no_restart_left():
    rises_ = [rise(), rise(onset=210, recovering=True, lr_scale=0.1), rise()]
    assert night(*((each, 200) for each in rises_), policy=replace(LOWERING, restarts=1)) == [
        plan(200, lr_scale=0.1),
        plan(200, lr_scale=1, restores_rate=True),
        Reason.SAME_RISE,
    ]


def test_the_same_rise_at_the_same_rate_is_let_run():
    assert night((rise(), 200), (rise(), 200)) == [plan(200), Reason.SAME_RISE]


@pytest.mark.parametrize("second", [rise(onset=260, lr_scale=0.1), rise(height=0.3, lr_scale=0.1)])
def test_a_rise_that_the_lower_rate_put_off_or_shrank_is_the_rates(second):
    assert night((rise(), 200), (second, 200), policy=LOWERING)[1].lr_scale == pytest.approx(0.01)


def test_a_bad_batch_is_dropped_before_the_rate_is_cut_and_the_rate_is_cut_once():
    failures = [(NAN, 150), (NAN, 150), (replace(NAN, lr_scale=0.1), 150)]
    assert night(*failures, policy=replace(LOWERING, restarts=9), can_drop=True) == [
        plan(drops_updates=True),
        plan(drops_updates=True, lr_scale=0.1),
        Reason.SAME_STEP,
    ]


def test_nan_at_the_end_of_a_rise_is_the_rate():
    found = decision(replace(NAN, after_rise=True), policy=LOWERING, can_drop=True)
    assert found == plan(drops_updates=True, lr_scale=0.1)


def test_a_loss_that_is_only_zero_keeps_its_rate_and_is_not_stopped():
    zero = replace(NAN, fault=replace(NAN.fault, value=0.0))
    assert night((zero, 150), (zero, 150), policy=LOWERING) == [plan(), Reason.SAME_STEP]
    assert not restart.stops_training(zero, Reason.SAME_STEP)
    assert restart.stops_training(NAN, Reason.SAME_STEP)
    assert not restart.stops_training(NAN, Reason.SEVERAL_NODES)


def test_too_many_drops_are_not_the_data():
    earlier = (restarted(NAN, plan(drops_updates=True)),)
    assert (
        decision(NAN, earlier=earlier, can_drop=True, over_budget_from=173) is Reason.NOT_THE_DATA
    )


def test_what_a_plan_changed_outlasts_a_later_crash():
    assert night((NAN, 150), (CRASH, 200), can_drop=True)[1] == plan(200, drops_updates=True)


def out_of_memory(*steps):
    return [(setback(cause="gpu_memory", onset=n, leeway=0, in_step=True), 0) for n in steps]


@pytest.mark.parametrize(
    ("steps", "can_drop", "last"),
    [
        ((51, 51), True, plan(0, skip_steps=(51,))),
        ((51, 53), True, plan(0)),
        ((51, 51, 57, 57), True, plan(0, skip_steps=(51, 57))),
        ((51, 51, 52), True, Reason.NOT_THE_DATA),
        ((11, 11, 21, 21, 31, 31, 41, 41), True, Reason.NOT_THE_DATA),
        ((1, 1, 1), True, Reason.NO_PROGRESS),
        ((51, 51, 51), False, Reason.NO_PROGRESS),
    ],
)
def test_a_batch_that_runs_out_of_memory_twice_is_skipped(steps, can_drop, last):
    decisions = night(*out_of_memory(*steps), can_drop=can_drop)
    assert (len(decisions), decisions[-1]) == (len(steps), last)


@pytest.mark.parametrize(
    ("error", "onsets", "restarts"),
    [
        ("ValueError", (None, None, None), 1),
        ("KeyError", (8, 8, 8), 1),
        ("KeyError", (8, 40, 80), 2),
        ("ConnectionError", (None, None, None), 2),
    ],
)
def test_an_error_that_plainly_repeats_is_retried_once(error, onsets, restarts):
    failures = [(setback(cause="exception", onset=each), 0) for each in onsets]
    assert sum(isinstance(each, RestartPlan) for each in night(*failures, error=error)) == restarts
    printed = JobState(state="ended", failure=Failure("exception", f"{error}: why"))
    assert night(*failures, outcome=printed) == night(*failures, error=error)


@pytest.mark.parametrize(
    ("again", "first_plan", "expected"),
    [
        (NAN, plan(), True),
        (replace(NAN, onset=230), plan(), False),
        (replace(NAN, after_rise=True), plan(), False),
        (replace(NAN, after_rise=True), plan(lr_scale=0.1), True),
    ],
)
def test_when_the_rate_is_ruled_out(again, first_plan, expected):
    assert restart.rules_out_the_rate(again, [restarted(NAN, first_plan)]) == expected


def test_with_no_restart_to_follow_only_a_hung_job_is_ended():
    assert restart.ends_job(HANG, Reason.USED_UP)
    assert not restart.ends_job(NAN, Reason.USED_UP)
    assert not restart.ends_job(HANG, Reason.SEVERAL_NODES)


@pytest.mark.parametrize(
    ("shape", "rows", "is_recovering"),
    [
        (lambda n: 2.6 + 1.3 * 0.7**n, 11, True),  # harder data
        (lambda n: 2.6 + 1.3 * 0.7**n, 60, True),  # which levels off above the old loss
        (lambda n: 5 + 4 * 0.9**n, 11, True),  # data that the model knows nothing of
        (lambda n: 4.2 + 900 * 0.2**n, 20, False),  # a blow-up that falls back to chance
        (lambda n: 4.5, 11, False),
        (lambda n: 3.0, 11, False),
        (lambda n: 2 * 1.2**n, 11, False),
        (lambda n: math.nan, 11, False),
    ],
)
def test_whether_a_rise_is_recovering(shape, rows, is_recovering):
    noise = random.Random(1)
    losses = [4.0, *[1.3] * 39, *map(shape, range(rows))]
    points = [(5 * n, loss * noise.gauss(1, 0.01)) for n, loss in enumerate(losses, 1)]
    assert rises.describe(points, 205, 1.3).is_recovering == is_recovering


NAMED, CUT = ResumeRequest(step=150), ResumeRequest(step=150, lr_scale=0.1)


@pytest.mark.parametrize(
    ("asked", "last", "in_force", "is_broken", "expected"),
    [
        (NAMED, None, 1, False, (150, None)),
        (NAMED, NAMED, 1, False, (None, None)),  # a requeue keeps the work done since
        (NAMED, ResumeRequest(step=100), 0.1, False, (150, 0.1)),
        (CUT, None, 1, True, (150, 0.1)),
        (CUT, CUT, 0.1, False, (None, 0.1)),
        (CUT, CUT, 0.1, True, (None, 0.01)),
        (CUT, CUT, 0.01, False, (None, 0.01)),
        (ResumeRequest(lr_scale=1), CUT, 0.01, True, (None, 1)),
        (ResumeRequest(lr_scale=0.5), CUT, 0.1, False, (None, 0.5)),
    ],
)
def test_resume(asked, last, in_force, is_broken, expected):
    found = decide_resume(asked, last, lr_scale=in_force, is_broken=is_broken)
    assert (found.step, found.lr_scale) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("before", "step", "times"), [(HANG, 173, 5), (HANG, 90, 1), (CRASH, 173, 1)]
)
def test_a_silence_that_returns_at_one_step_is_given_longer(before, step, times):
    assert restart.patience_at(step, [restarted(before, plan())]) == times
