"""Updates that a plan drops or skips, with the real Trainer."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import REPOSITORY
from tests.support.injected import examples, outcome, small_model, small_trainer, train
from tests.support.loopback import reserve_port
from tests.support.training import read_log
from tests.trainer.test_run import TRANSFORMERS_4
from watcher.launcher.injected.records import Began, Dropped, Plan, StepFailed, Training

pytestmark = pytest.mark.trainer


def plan(jobs, **fields):
    return Plan(Training(str(jobs.folder / "out")), **fields)


def with_bad_rows(*rows):
    data = examples()
    for row in rows:
        data[row]["x"][0] = math.nan
    return data


def rows_of(dropped):
    files = Path(dropped.examples).glob(f"step-{dropped.step}-rank-*.jsonl")
    lines = [json.loads(line) for each in files for line in each.read_text().splitlines()]
    return [row for line in lines for row in line["rows"]]


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {"max_steps": 32, "max_grad_norm": 0}),
        (2, {"max_steps": 8, "gradient_accumulation_steps": 2}),
    ],
)
def test_a_bad_example_costs_one_update_an_epoch_on_every_rank(jobs, ranks, options):
    def script():
        return train(data=with_bad_rows(41), logging_nan_inf_filter=False, **options)

    results = jobs.launch(script, plan(jobs, drop_budget=2), ranks=ranks)
    assert results == results[:1] * ranks
    assert all(map(math.isfinite, results[0]["weights"]))
    assert [(each.over_budget, 41 in rows_of(each)) for each in jobs.of(Dropped)] == [
        (False, True)
    ] * 2
    assert "NaN" not in json.dumps(read_log(jobs.folder / "out"))
    assert jobs.of(Began)[0].can_drop


def test_the_guard_changes_nothing_about_healthy_training(jobs):
    assert jobs.launch(train, plan(jobs, drop_budget=2)) == jobs.launch(lambda: train("plain"))


def test_past_the_budget_the_fault_shows_again(jobs):
    data = with_bad_rows(*range(0, 64, 4))
    (result,) = jobs.launch(lambda: train(data=data), plan(jobs, drop_budget=2))
    assert [each.over_budget for each in jobs.of(Dropped)] == [False, False, True]
    assert math.isnan(result["weights"][0])


def test_a_dropped_batch_leaves_nothing_in_batch_normalisation(jobs):
    def script():
        import torch

        model = small_model()
        model[1] = torch.nn.BatchNorm1d(8)
        train(model=model, data=with_bad_rows(41), max_steps=16)
        return model[1].running_mean.tolist()

    (means,) = jobs.launch(script, plan(jobs, drop_budget=2))
    assert all(math.isfinite(each) and each for each in means)


def test_a_step_that_fails_on_one_rank_is_skipped_on_all(jobs):
    def script():
        import torch
        from transformers import Trainer

        class Tight(Trainer):
            def compute_loss(self, *given, **named):
                if self.state.global_step == 4 and self.args.process_index == 1:
                    raise torch.OutOfMemoryError("CUDA out of memory")
                return super().compute_loss(*given, **named)

        trainer = small_trainer(kind=Tight, gradient_accumulation_steps=2)
        trainer.train()
        return outcome(trainer)

    assert jobs.launch(script, ranks=2) == [None, None]
    assert {each.step for each in jobs.of(StepFailed)} == {5}
    resume = plan(jobs, checkpoint=str(jobs.folder / "out/checkpoint-4"), skip_steps=(5,))
    first, second = jobs.launch(script, resume, ranks=2)
    assert first == second
    assert len(first["rates"]) == 12
    (dropped,) = jobs.of(Dropped)
    assert (dropped.step, dropped.reason, len(set(rows_of(dropped)))) == (5, "out_of_memory", 16)


@pytest.mark.parametrize("failing", [{5, 9}, {5, 9, 10}])
def test_a_batch_that_was_too_large_costs_no_restart_in_later_epochs(jobs, failing):
    def script():
        import torch
        from transformers import Trainer

        class Tight(Trainer):
            def compute_loss(self, *given, **named):
                if self.state.global_step + 1 in failing:
                    raise torch.OutOfMemoryError("CUDA out of memory")
                return super().compute_loss(*given, **named)

        return train(kind=Tight, gradient_accumulation_steps=2)

    (result,) = jobs.launch(script, plan(jobs, skip_steps=(5,)))
    assert [each.step for each in jobs.of(Dropped)] == [5, 9]
    assert (result is None) == (10 in failing)  # two in a row are no bad batch


def test_transformers_4_drops_it_too_under_torchrun_with_accumulation(jobs):
    if not TRANSFORMERS_4.is_dir():
        pytest.skip("`make test-trainer` installs transformers 4")
    (jobs.folder / "train.py").write_text("""if True:
        import json, os, sys
        sys.modules.update(datasets=None, peft=None)  # they are too new for this Trainer
        import transformers
        from tests.trainer.test_bad_batches import train, with_bad_rows
        assert transformers.__version__.startswith("4.")
        result = train(data=with_bad_rows(41), max_steps=8, gradient_accumulation_steps=2)
        with open(f"rank-{os.environ['RANK']}.json", "w") as file:
            json.dump(result["weights"], file, allow_nan=False)
    """)
    jobs.link.prepare([plan(jobs, drop_budget=2)], keeps=False)
    with reserve_port() as holder:
        address = f"--master-addr 127.0.0.1 --master-port {holder.getsockname()[1]}"
    path = os.pathsep.join(map(str, [jobs.link.folder, TRANSFORMERS_4, REPOSITORY]))
    subprocess.run(
        [
            sys.executable,
            *f"-m torch.distributed.run --nproc-per-node 2 {address} train.py".split(),
        ],
        cwd=jobs.folder,
        env=os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        check=True,
    )
    assert len({(jobs.folder / f"rank-{rank}.json").read_text() for rank in (0, 1)}) == 1
    dropped = [each for each in jobs.link.new_reports() if isinstance(each, Dropped)]
    assert [41 in rows_of(each) for each in dropped] == [True, True]
