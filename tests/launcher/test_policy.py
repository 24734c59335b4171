"""The restart decision, and which messages it replaces, with no processes."""

import signal

import pytest

from watcher.launcher import nodes, policy
from watcher.launcher.diagnosis import death
from watcher.launcher.policy import Setback, Trouble
from watcher.launcher.screen import FOR_A_DECISION, FOR_AN_EXIT, Screen, Topic
from watcher.model.incident import Fault, Severity
from watcher.model.message import Kind, Message


def setback(cause="crash", good_step=150, trouble=Trouble.DIED, obstacle=None):
    fault = Fault(rule="stall", severity=Severity.CRITICAL, message="", cause=cause)
    return Setback(trouble=trouble, fault=fault, good_step=good_step, obstacle=obstacle)


def launches(setbacks, restarts=10):
    """How many there are if each ends in the next setback, and one more would succeed."""
    refusals = [policy.refusal(each, setbacks[:n], restarts) for n, each in enumerate(setbacks)]
    return next((n + 1 for n, why in enumerate(refusals) if why), len(setbacks) + 1)


NAN = setback(None, trouble=Trouble.NON_FINITE)
DIVERGED = setback(None, trouble=Trouble.DIVERGED)


@pytest.mark.parametrize(
    ("setbacks", "expected"),
    [
        ([setback()] * 9, 3),
        ([NAN, DIVERGED] * 4, 3),
        ([setback(good_step=step) for step in (50, 100, 150, 200)], 5),
        ([setback(good_step=step) for step in (50, 50, 100, 100, 150)], 6),
        ([setback(good_step=step) for step in (150, 100, 150, 100)], 3),
        ([setback(), setback("hung"), NAN], 4),
        ([setback(), setback("hung")] * 5, 5),
    ],
)
def test_it_gives_up_on_a_cause_that_returns_with_no_progress(setbacks, expected):
    assert launches(setbacks) == expected


@pytest.mark.parametrize("restarts", [0, 1, 2])
def test_the_budget_holds_despite_progress(restarts):
    assert launches([setback(good_step=step) for step in range(9)], restarts) == restarts + 1


@pytest.mark.parametrize("cause", policy.ON_PURPOSE)
def test_what_was_ended_on_purpose_stays_ended(cause):
    assert launches([setback(cause)]) == 1


def test_a_divergence_is_trained_all_over_again_only_at_a_lower_rate():
    diverged = setback(None, good_step=0, trouble=Trouble.DIVERGED)
    assert "no good checkpoint" in policy.refusal(diverged, [], 2)
    assert policy.refusal(diverged, [], 2, lr_scale=0.1) is None


def test_only_harm_to_the_weights_lowers_the_rate():
    scales = [policy.next_scale(each, 0.5, 0.1) for each in (NAN, DIVERGED, setback())]
    assert scales == [0.05, 0.05, 0.5]
    assert policy.next_scale(NAN, 1, None) == 1


def test_with_no_restart_to_follow_only_a_hopeless_job_is_ended():
    assert policy.ends_job(DIVERGED, None)
    assert policy.ends_job(NAN, "used up")
    assert not policy.ends_job(DIVERGED, "used up")
    assert not policy.ends_job(setback("hung", trouble=Trouble.HUNG, obstacle="nodes"), "nodes")


TRACEBACK = b'Traceback (most recent call last):\n  File "t.py", line 1, in <module>\n    f()\n'
TIME_LIMIT = (
    b"slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T03:00:00 DUE TO TIME LIMIT ***\n"
)


@pytest.mark.parametrize(
    ("status", "tail", "signals", "cause"),
    [
        (1, TRACEBACK + b"KeyError: 'labels'\n", [], "exception"),
        (1, TRACEBACK + b"RuntimeError: CUDA out of memory.\n", [], "gpu_memory"),
        (-9, b"", [], "crash"),
        (139, b"", [], "crash"),
        (3, b"giving up\n", [], "crash"),
        (-15, b"", [], "cancelled"),
        (130, b"", [], "cancelled"),
        (-15, TIME_LIMIT, [signal.SIGTERM], "time_limit"),
        (1, TRACEBACK + b"RuntimeError: DataLoader worker exited\n", [signal.SIGTERM], "cancelled"),
        (-9, b"", [signal.SIGTERM], "cancelled"),
    ],
)
def test_the_cause_of_an_exit(status, tail, signals, cause):
    assert death(status, tail, None, signals).fault.cause == cause


def test_an_error_that_a_successful_command_printed_is_no_death():
    assert death(0, TRACEBACK + b"KeyError: 'labels'\n", None, []) is None


@pytest.mark.parametrize(
    ("command", "environment", "is_refused"),
    [
        ("torchrun --nnodes 2 t.py", {}, True),
        ("torchrun --nnodes=1:4 t.py", {}, True),
        ("accelerate launch --num_machines 2 t.py", {}, True),
        ("srun python t.py", {"SLURM_JOB_NUM_NODES": "2"}, True),
        ("python t.py", {"SLURM_STEP_NUM_TASKS": "8"}, True),
        ("torchrun --nnodes 1 --nproc-per-node 8 t.py", {"SLURM_JOB_NUM_NODES": "1"}, False),
    ],
)
def test_several_nodes(command, environment, is_refused):
    assert bool(nodes.obstacle(command.split(), environment)) == is_refused


def message(rule, kind=Kind.OPENED, severity=Severity.CRITICAL, run="/run"):
    words = {"name": "", "host": "", "title": "", "summary": ""}
    return Message(kind=kind, rule=rule, severity=severity, run=run, **words)


def healing():
    screen = Screen()
    screen.healing = True
    return screen


def test_a_held_message_goes_out_if_the_launcher_does_nothing():
    screen = healing()
    alert, recovery = message("non_finite"), message("non_finite", Kind.RESOLVED)
    assert not screen.passes(["a"], alert, 0)
    assert not screen.passes(["a"], recovery, 0)
    assert screen.due(1, is_dying=False) == []
    due = screen.due(FOR_A_DECISION, is_dying=False)
    assert [each.message for each in due] == [alert, recovery]


def test_a_death_waits_for_the_exit_and_a_hang_does_not():
    screen = Screen()
    assert not screen.passes(["a"], message("stall"), 0)
    assert screen.due(FOR_AN_EXIT - 1, is_dying=True) == []
    assert len(screen.due(0, is_dying=False)) == 1


def test_a_restart_replaces_the_alert_and_its_recovery_but_nothing_else():
    screen = healing()
    screen.passes(["a"], message("non_finite"), 0)
    screen.mute("/run", Topic.SETBACK)
    assert screen.passes(["a"], message("memory_ceiling"), 0)
    assert screen.passes(["a"], message("loss_spike", severity=Severity.WARNING, run="/other"), 0)
    screen.unmute("/run")
    assert not screen.passes(["a"], message("non_finite", Kind.RESOLVED), 0)
    assert screen.due(FOR_AN_EXIT, is_dying=False) == []
