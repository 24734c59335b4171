"""What the launcher concludes from the job's reports."""

import pytest

from watcher.launcher.injected.records import Began, Ended, OtherWork, Stepped, Training
from watcher.launcher.outcome_messages import by_trial
from watcher.launcher.trainings import Trainings
from watcher.model.incident import Severity
from watcher.model.message import Kind, Message


def began(rate="0.1", **facts):
    training = Training("/run2/out", traits={"data": "a", "learning_rate": rate})
    return Began(training, 0, "host", 1, **facts)


def after(*reports):
    trainings = Trainings([])
    for each in reports:
        trainings.take(each)
    return trainings


STEPPED = Stepped(began().training, 1, 0.1, 1.0)
ENDED = Ended(began().training, 9, "finished", final_weights="/weights")


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/run2/out/best_fold1.pt", True),
        ("/run2/adapter/model.safetensors", True),
        ("/run2/out/ema_200.pt", False),
        ("/run2/out/latest.pt", False),
        ("/run2/out/training_args.bin", False),
    ],
)
def test_a_fixed_name_saved_while_training_may_hold_the_best_weights(path, expected):
    assert after(began(), STEPPED, OtherWork(path)).keeps_its_best == expected
    assert not after(OtherWork(path), began(), STEPPED, ENDED, OtherWork(path)).keeps_its_best
    assert not after(began(), STEPPED, OtherWork(path), ENDED, began("0.01")).keeps_its_best


def test_a_loop_of_the_scripts_own_is_a_stage_unless_it_runs_within_a_training():
    assert after(OtherWork(), began()).has_unsaved_stage
    assert not after(began(), OtherWork()).has_unsaved_stage


def test_a_second_phase_on_the_same_model_is_no_sweep():
    assert after(began(), ENDED, began("0.01")).in_sweep
    assert not after(began(), ENDED, began("0.01", continues=True)).in_sweep


def test_trials_in_one_folder_are_told_apart_and_one_that_raised_is_listed():
    where = {"run": "/run2/out", "name": "out", "host": "host", "title": "", "summary": ""}
    finish = Message(kind=Kind.FINISHED, rule="finished", severity=Severity.INFO, **where)
    raised = Ended(ENDED.training, 3, "exception", error="OutOfMemoryError")
    named, (failed,) = by_trial([finish, finish], after(ENDED, raised, ENDED).endings)
    assert [each.name for each in named] == ["out (training 1)", "out (training 3)"]
    assert (failed.label, failed.text) == ("out (training 2)", "OutOfMemoryError at step 3")
