"""Which training takes a plan, and what the job reports, with the real Trainer."""

import os
import shutil
import signal
import sys

import pytest

from tests.support.injected import crash, examples, small_model, small_trainer, train
from tests.support.training import checkpoints, read_log
from watcher.launcher.injected.records import (
    Began,
    Ended,
    OtherWork,
    Plan,
    Refused,
    Saved,
    Stepped,
    Training,
)

pytestmark = pytest.mark.trainer


def crashed(jobs, folder="out", ranks=1, lr_scale=None, **options):
    """Crashes a training after step 10, and returns the plan that resumes it from step 8."""
    jobs.launch(lambda: train(folder, at={10: crash}, **options), ranks=ranks)
    training = jobs.of(Began)[-1].training
    return Plan(training, f"{training.folder}/checkpoint-8", lr_scale)


def steps(jobs):
    return [each.step for each in jobs.of(Began)]


def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(jobs):
    plan = crashed(jobs)
    assert [each.step for each in jobs.of(Saved)] == [4, 8]
    assert jobs.of(Ended) == [Ended(plan.training, 10, "exception", error="RuntimeError")]
    resumed = jobs.launch(train, plan)
    (began,) = jobs.of(Began)
    assert (began.step, began.plan) == (8, plan)
    assert [each.how for each in jobs.of(Ended)] == ["finished"]
    assert not jobs.of(OtherWork)
    assert resumed == jobs.launch(lambda: train("unbroken"))


@pytest.mark.parametrize(
    ("first", "second", "options", "step"),
    [
        ("run-20260101-235959", "run-20260102-000105", {}, 8),
        ("trial-0", "trial-1", {}, 0),
        ("run-20260101-235959", "run-20260102-000105", {"learning_rate": 1e-7}, 0),
        ("run-20260101-235959", "run-20260102-000105", {"seed": 1}, 0),
    ],
)
def test_only_the_same_training_takes_the_plan_in_a_new_folder(jobs, first, second, options, step):
    jobs.launch(lambda: train(second, **options), crashed(jobs, first))
    assert steps(jobs) == [step]
    assert checkpoints(jobs.folder / first) == ["checkpoint-4", "checkpoint-8"]


def test_the_next_fold_does_not_take_the_plan(jobs):
    jobs.launch(lambda: train("1767225660", data=examples(seed=1)), crashed(jobs, "1767225600"))
    assert steps(jobs) == [0]
    assert jobs.of(Refused)[0].differences == ("data",)


def test_another_training_in_the_same_folder_does_not_overwrite_the_checkpoints(jobs):
    jobs.launch(lambda: train(learning_rate=1e-7), crashed(jobs))
    (refused,) = jobs.of(Refused)
    assert (refused.differences, refused.exits) == (("learning_rate",), True)
    assert (jobs.codes, steps(jobs)) == ([1], [])


def test_an_earlier_stage_leaves_the_plan_to_its_own(jobs):
    jobs.launch(lambda: [train("sft"), train("dpo")], crashed(jobs, "dpo"))
    assert steps(jobs) == [0, 8]


def test_a_plan_is_used_once_so_the_scripts_own_resume_stands_after_that(jobs):
    def as_torchrun_restarts_it():
        if os.fork() == 0:
            train(max_steps=40, at={22: lambda _: os._exit(1)})
        os.wait()
        train(max_steps=40, resume=True)

    plan = crashed(jobs, max_steps=40)
    jobs.launch(as_torchrun_restarts_it, Plan(Training(plan.training.folder), plan.checkpoint))
    assert steps(jobs) == [8, 20]


def test_every_rank_takes_the_plan_or_none_does(jobs):
    plan = crashed(jobs, ranks=2, lr_scale=0.5)
    first, second = jobs.launch(train, plan, ranks=2)
    assert first == second
    assert steps(jobs) == [8]

    def impatient():
        if ranks := sys.modules.get("_watcher_job.ranks"):
            ranks._PATIENCE = 1
        return train(resume="out/checkpoint-4")

    two_nodes = {"environment": {"LOCAL_WORLD_SIZE": "1"}, "ranks_without_watcher": [1]}
    first, second = jobs.launch(impatient, plan, ranks=2, **two_nodes)
    assert first == second
    assert steps(jobs) == [4]
    assert [each.reason for each in jobs.of(Refused)] == ["ranks"]


def test_a_script_that_empties_its_folder_resumes_and_loses_nothing(jobs):
    plan = crashed(jobs, "runs/out")
    (jobs.folder / "runs/out/scores.txt").write_text("0.9")
    jobs.launch(lambda: [shutil.rmtree("runs"), train("runs/out")], plan)
    assert [each.step for each in jobs.of(Began)] == [8]
    assert len(checkpoints(jobs.folder / "runs/out")) == 3
    assert (jobs.folder / "runs/out/scores.txt").read_text() == "0.9"
    assert not list(jobs.folder.rglob("_watcher-spare"))


def test_watchers_files_do_not_make_a_folder_look_used(jobs):
    jobs.launch(lambda: train(at={2: crash}))
    plan = Plan(jobs.of(Began)[0].training)
    ((found, _),) = jobs.launch(lambda: [os.listdir("out"), train()], plan)
    assert found == []
    assert len(read_log(jobs.folder / "out", "start")) == 2


def test_a_cut_is_absolute_and_travels_in_the_checkpoints(jobs):
    (own,) = jobs.launch(lambda: train("own", max_steps=20))
    plan = crashed(jobs, max_steps=20, lr_scale=0.1)
    later = f"{plan.training.folder}/checkpoint-12"
    for each, scale in [
        (plan, 0.1),
        (Plan(plan.training, later), 0.1),
        (Plan(plan.training, later, 0.1), 0.1),
        (Plan(plan.training, later, 1.0), 1.0),
    ]:
        (result,) = jobs.launch(lambda: train(max_steps=20), each)
        assert result["rates"][12:] == pytest.approx([scale * rate for rate in own["rates"][12:]])
        assert jobs.of(Stepped)[0].lr_scale == jobs.of(Began)[0].lr_scale == scale


def test_a_checkpoint_with_only_the_model_resumes_at_the_schedules_rate(jobs):
    options = {"save_only_model": True, "warmup_steps": 2, "lr_scheduler_type": "cosine"}
    (own,) = jobs.launch(lambda: train("own", **options))
    (result,) = jobs.launch(lambda: train(**options), crashed(jobs, lr_scale=0.5, **options))
    assert result["rates"][8:] == pytest.approx([0.5 * rate for rate in own["rates"][8:]])
    assert not jobs.of(Began)[0].saves_optimizer


def test_each_way_of_ending_is_told_apart(jobs):
    class TrialPruned(Exception):
        pass

    def prune(_):
        raise TrialPruned

    def script():
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
        endings = {
            "early": lambda control: setattr(control, "should_training_stop", True),
            "exit": lambda _: sys.exit(0),
            "pruned": prune,
            "signal": lambda _: signal.raise_signal(signal.SIGUSR1),
            "error": crash,
            "last": lambda _: None,
        }
        for name, ending in endings.items():
            try:
                train(name, at={2: ending}, max_steps=3)
            except BaseException:
                continue

    jobs.launch(script)
    hows = ["finished", "sys_exit", "pruned", "interrupted", "exception", "finished"]
    assert [each.how for each in jobs.of(Ended)] == hows
    last = [read_log(jobs.folder / name)[-1] for name in ("exit", "pruned", "error")]
    assert [line["event"] for line in last] == ["end", "end", "failure"]
    assert "CUDA error" in last[-1]["errors"][0]


def test_an_error_that_the_script_retries_is_no_failure(jobs):
    def script():
        try:
            train(at={2: crash})
        except RuntimeError:
            train()

    jobs.launch(script)
    assert not read_log(jobs.folder / "out", "failure")
    assert [each.training.place for each in jobs.of(Began)] == [0, 1]


def test_work_that_no_plan_covers_is_reported(jobs):
    def script():
        import torch

        model = small_model()
        train(at={2: lambda _: torch.save({}, "best.pt"), 3: lambda _: torch.save({}, "best.pt")})
        torch.optim.SGD(model.parameters()).step()
        small_trainer("final").save_model()

    jobs.launch(script)
    saved = [each.saved and os.path.relpath(each.saved, jobs.folder) for each in jobs.of(OtherWork)]
    assert saved[:3] == ["best.pt", None, "final/model.safetensors"]
