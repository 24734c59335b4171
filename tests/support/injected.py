"""Runs a function as a job of `watcher run` would run it: with the injected code, and a link.

Each launch is a fork of the test's process, which saves importing torch again.
"""

import importlib
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

from tests.support.loopback import reserve_port
from watcher.launcher.job_link import JobLink


class Jobs:
    """Launches jobs in `folder`, and answers their reports at once."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.link = JobLink(str(self.folder / "state"))
        self.reports, self.codes = [], []

    def launch(self, script, *plans, ranks=1, ranks_without_watcher=(), environment=None):
        """Returns what `script()` returned on each rank, or `None` where it raised."""
        importlib.import_module("transformers.trainer")
        importlib.import_module("transformers.models.gpt2.modeling_gpt2")
        self.link.prepare(plans, keeps=True, heals=True)
        with reserve_port() as holder:
            port = holder.getsockname()[1]
        processes = []
        for rank in range(ranks):
            variables = (_rank_variables(rank, ranks, port) if ranks > 1 else {}) | (
                environment or {}
            )
            arguments = (script, rank, variables, rank not in ranks_without_watcher)
            processes.append(
                multiprocessing.get_context("fork").Process(None, self._job, args=arguments)
            )
            self._result(rank).unlink(missing_ok=True)
            processes[-1].start()
        self.reports = []
        try:
            while any(each.is_alive() for each in processes):
                self._answer()
                time.sleep(0.01)
        finally:
            for each in processes:
                each.kill()
        self._answer()
        self.link.restore()
        self.codes = [each.exitcode for each in processes]
        results = map(self._result, range(ranks))
        return [json.loads(each.read_text()) if each.exists() else None for each in results]

    def close(self):
        self.link.close()

    def of(self, kind):
        """Returns the last launch's reports of one kind."""
        return [each for each in self.reports if isinstance(each, kind)]

    def _answer(self):
        self.reports += self.link.new_reports()
        if self.reports:
            self.link.answer(self.reports[-1])

    def _result(self, rank):
        return self.folder / f"result-{rank}.json"

    def _job(self, script, rank, variables, has_watcher):
        import torch
        from accelerate.state import AcceleratorState

        torch.set_num_threads(1)
        AcceleratorState._reset_state(True)
        os.chdir(self.folder)
        os.environ.update(variables)
        if has_watcher:
            sys.path.insert(0, str(self.link.folder))
            importlib.import_module("_watcher_job.import_hook")
            patch = importlib.import_module("_watcher_job.trainer_patch").patch
            patch(sys.modules["transformers.trainer"])
        self._result(rank).write_text(json.dumps(script()))


def _rank_variables(rank, ranks, port):
    return {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)),
    }


def examples(count=64, seed=0):
    import torch

    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return [{"x": each, "labels": each.sum()} for each in inputs]


def small_model():
    import torch

    class Model(torch.nn.Sequential):
        def forward(self, x, labels):
            return {"loss": (super().forward(x).squeeze(-1) - labels).pow(2).mean()}

    torch.manual_seed(0)
    return Model(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))


def small_trainer(folder="out", at=None, model=None, data=None, kind=None, more=None, **arguments):
    """`at` maps a step to a function that gets the Trainer's control at the end of that step."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Events(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            (at or {}).get(state.global_step, lambda _: None)(control)

    defaults = {"max_steps": 12, "save_steps": 4, "logging_steps": 1, "learning_rate": 0.01}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}
    if "RANK" in os.environ:
        quiet |= {"ddp_backend": "gloo", "ddp_timeout": 120}
    args = TrainingArguments(folder, per_device_train_batch_size=4, **defaults | quiet | arguments)
    return (kind or Trainer)(
        model or small_model(),
        args,
        train_dataset=examples() if data is None else data,
        callbacks=[Events()],
        **more or {},
    )


def train(folder="out", resume=None, **options):
    """Returns the final weights, and the rate at each step."""
    trainer = small_trainer(folder, **options)
    trainer.train(resume)
    return outcome(trainer)


def outcome(trainer):
    rows = [row for row in trainer.state.log_history if "learning_rate" in row]
    weights = [value for each in trainer.model.parameters() for value in each.flatten().tolist()]
    return {"weights": weights, "rates": [row["learning_rate"] for row in rows]}


def crash(_=None):
    raise RuntimeError("CUDA error: unspecified launch failure")
