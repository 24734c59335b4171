"""A relaunch of a script that trains more than once, or that logs to a tracker."""

import os
import sys

import pytest

from tests.support.injected import crash, examples, outcome, small_trainer, train
from watcher.launcher.injected import finished
from watcher.launcher.injected.records import Began, Ended, OtherWork, Plan, Refused, Replayed

pytestmark = pytest.mark.trainer


def plans_after(jobs):
    """Returns the plans that take up the last launch, whose last training crashed at step 10."""
    *stages, broken = jobs.of(Ended)
    assert all(finished.is_usable(each.final_weights) for each in stages)
    plans = [Plan(each.training, each.final_weights, finished=True) for each in stages]
    return [*plans, Plan(broken.training, f"{broken.training.folder}/checkpoint-8")]


def stop(control):
    control.should_training_stop = True


@pytest.mark.parametrize(
    ("ranks", "second_folder", "first_stage", "largest_copy"),
    [
        (1, "dpo", {"at": {6: stop}, "save_strategy": "no"}, 2**30),
        (2, "sft", {"max_steps": 3}, 2**30),
        (1, "dpo", {"max_steps": 6}, 0),
    ],
    ids=["stopped early", "in one folder", "too large to copy"],
)
def test_two_stages_end_as_if_unbroken(jobs, ranks, second_folder, first_stage, largest_copy):
    def script(top, at=None):
        import torch

        sys.modules["_watcher_job.finished"]._LARGEST_COPY = largest_copy
        first = small_trainer(f"{top}/sft", **first_stage)
        result = first.train()
        between = [result.metrics["train_loss"], first.state.global_step, torch.rand(1).item()]
        between.append(outcome(first))
        return between, train(f"{top}/{second_folder}", model=first.model, at=at)

    unbroken = jobs.launch(lambda: script("unbroken"), ranks=ranks)
    jobs.launch(lambda: script("out", {10: crash}), ranks=ranks)
    assert not jobs.of(OtherWork)
    plans = plans_after(jobs)
    assert jobs.launch(lambda: script("out"), *plans, ranks=ranks) == unbroken
    assert [each.plan for each in jobs.of(Replayed)] == plans[:1]
    assert [each.step for each in jobs.of(Began)] == [8]
    jobs.close()
    assert not os.path.exists(plans[0].checkpoint)


def test_each_fold_gets_its_own_weights_in_a_folder_named_after_the_time(jobs):
    def folds(time, at=None):
        options = [{}, {}, {"at": at}]
        return [train(str(time + n), data=examples(seed=n), **options[n]) for n in range(3)]

    unbroken = jobs.launch(lambda: folds(1767220000))
    jobs.launch(lambda: folds(1767230000, {10: crash}))
    assert jobs.launch(lambda: folds(1767240000), *plans_after(jobs)) == unbroken
    assert (len(jobs.of(Replayed)), [each.step for each in jobs.of(Began)]) == (2, [8])


def test_a_script_that_passes_over_a_finished_fold_does_not_get_its_weights(jobs):
    jobs.launch(lambda: [train(), train(data=examples(seed=1), at={10: crash})])
    jobs.launch(lambda: train(data=examples(seed=1)), *plans_after(jobs))
    assert not jobs.of(Replayed)
    assert jobs.of(Refused)[0].exits


@pytest.mark.parametrize("opener", ["trainer", "script"])
def test_a_relaunch_logs_to_the_same_tracker_runs(jobs, opener):
    offline = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{each}DIR": str(jobs.folder) for each in ("", "CONFIG_", "CACHE_", "DATA_")},
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": (jobs.folder / "mlruns").as_uri(),
    }

    def script(folder, at=None):
        import mlflow
        import wandb

        if opener == "script":
            wandb.init(project="tests", name=folder)
            mlflow.start_run()
            mlflow.log_param("folder", folder)
        try:
            train(folder, report_to=["wandb", "mlflow"], at=at)
            mlflow.end_run()
        finally:
            wandb.teardown()
        return [each.info.status for each in mlflow.MlflowClient().search_runs(["0"])]

    jobs.launch(lambda: script("20260101-235959", {10: crash}), environment=offline)
    plans = plans_after(jobs)
    statuses = jobs.launch(lambda: script("20260102-000105"), *plans, environment=offline)
    assert statuses == [["FINISHED"]]
    files = [each.name for each in jobs.folder.glob("wandb/offline-run-*/*.wandb")]
    assert (len(files), len(set(files))) == (2, 1)


def test_a_stage_finds_the_checkpoints_of_the_one_before_in_a_new_folder(jobs):
    def script(time, at=None):
        train(f"{time}/head", max_steps=6)
        found = sorted(name for name in os.listdir(f"{time}/head") if "checkpoint" in name)
        return found, train(f"{time}/full", at=at)

    jobs.launch(lambda: script(1767230000, {10: crash}))
    ((found, _),) = jobs.launch(lambda: script(1767240000), *plans_after(jobs))
    assert (found, len(jobs.of(Replayed))) == (["checkpoint-4", "checkpoint-6"], 1)


def test_early_stopping_goes_on_counting_after_a_resume(jobs):
    def script(at=None):
        from transformers import EarlyStoppingCallback

        every = {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True}
        more = {"eval_dataset": examples(4)}
        trainer = small_trainer(at=at, more=more, max_steps=40, **every)
        trainer.add_callback(EarlyStoppingCallback(2, early_stopping_threshold=1e9))
        trainer.train()
        return trainer.state.global_step

    jobs.launch(lambda: script({10: crash}))
    assert jobs.launch(script, *plans_after(jobs)) == [12]
