import pytest

from tests.support.stepping import observe
from watcher.engine import actions
from watcher.engine.run import Run
from watcher.model.incident import Fault, Severity
from watcher.model.snapshot import Ending
from watcher.settings import Command, Watch


def watch(**options):
    return Watch(path="/", command=(Command(run=("requeue",), rules=("stall",), **options),))


def stall(run, cause=None):
    fault = Fault(rule="stall", severity=Severity.CRITICAL, message="", cause=cause)
    run.ledger.report("stall", fault, now=1)


def attempts(run, watched, state):
    return [each.attempt for each in actions.decide(run, watched, state, now=1)]


def test_a_command_waits_for_its_cause_and_runs_once():
    run, state = Run(path="/gpt", name="gpt"), actions.ActionState()
    picky, started = watch(causes=("preempted", "time_limit")), []
    for cause in (None, "gpu_memory", "preempted", "preempted", "time_limit"):
        stall(run, cause)
        started.append(attempts(run, picky, state))
    assert started == [[], [], [1], [], []]


def test_a_dismissed_incident_starts_nothing():
    run = Run(path="/gpt", name="gpt")
    stall(run)
    run.ledger.acknowledge(1, 1, dismiss=True)
    assert attempts(run, watch(), actions.ActionState()) == []


@pytest.mark.parametrize(("ending", "then"), [(None, []), (Ending.FINISHED, [1])])
def test_only_a_good_finish_gives_the_folder_s_next_run_new_attempts(ending, then):
    run, once = Run(path="/gpt", name="gpt"), watch(max_attempts=1)
    stall(run)
    assert attempts(run, once, run.actions) == [1]
    run.ledger.report("stall", None, now=2)
    observe(run, 3, ending=ending)
    observe(run, 4, new_run=True)
    stall(run)
    assert attempts(run, once, run.actions) == then
