"""Train a tiny GPT-2 with the real Trainer, optionally breaking the run on purpose.

Faults act on weights, batches, the optimizer or the process, never on the logs.
Runs on one CPU thread and downloads nothing. A `hang` run must be killed.
"""

from __future__ import annotations

import argparse
import ctypes
import os
import signal
import threading
import time
from pathlib import Path
from typing import Any

import torch
from transformers import (
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainingArguments,
    set_seed,
)

FAULTS = ("none", "nan", "spike", "diverge", "overfit", "hang", "slow", "crash")
FAULTS += ("gpu-memory", "key-error", "dataset-hang", "gil-hang")
VOCAB, LENGTH, BATCH, SPIKE_STEPS = 64, 32, 16, 5


def make_rows(count: int, seed: int) -> list[dict[str, torch.Tensor]]:
    """Each token has three possible successors, so the best loss is ln(3) = 1.10."""
    rng = torch.Generator().manual_seed(seed)
    ids = torch.randint(VOCAB, (count, LENGTH), generator=rng)
    for i in range(1, LENGTH):
        branch = torch.randint(3, (count,), generator=rng)
        ids[:, i] = (ids[:, i - 1] * 5 + branch * 7 + 1) % VOCAB
    return [{"input_ids": row, "labels": row} for row in ids]


class Rows(torch.utils.data.Dataset):
    def __init__(self, rows: list[dict[str, torch.Tensor]]) -> None:
        self.rows, self.hangs = rows, False

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        if self.hangs:
            fetch_from_dead_server()
        return self.rows[index]


def fetch_from_dead_server() -> None:
    threading.Event().wait()


def hold_the_gil() -> None:
    ctypes.PyDLL(None).sleep(9999)


class FaultyTrainer(Trainer):
    """The stock Trainer, with a fault injected just before the forward pass."""

    def __init__(self, options: argparse.Namespace, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.options = options
        tiny_set = make_rows(BATCH, options.seed + 2)
        self.tiny_set = torch.stack([row["input_ids"] for row in tiny_set])

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        since = self.state.global_step + 1 - self.options.fault_step
        fault = self.options.fault if since >= 0 else "none"
        time.sleep(self.options.step_seconds)
        while self.state.global_step == self.options.hold_after and not self.options.until.exists():
            time.sleep(0.05)
        if fault == "nan" and since == 0:
            next(model.parameters()).data.fill_(float("nan"))
        elif fault == "spike" and since < SPIKE_STEPS:
            noise = torch.randint_like(inputs["input_ids"], VOCAB)
            inputs.update(input_ids=noise, labels=noise)
        elif fault == "diverge" and self.optimizer is not None:
            for group in self.optimizer.param_groups:
                group["lr"] = min(self.args.learning_rate * 1.1 ** min(since, 99), 1.0)
        elif fault == "overfit":
            inputs.update(input_ids=self.tiny_set, labels=self.tiny_set)
        elif fault == "slow":
            time.sleep(max(4 * self.options.step_seconds, 0.2))
        elif fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "gpu-memory":
            raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        elif fault == "key-error" and self.args.process_index == self.args.world_size - 1:
            inputs["no_such_column"]
        elif fault == "gil-hang":
            hold_the_gil()
        self.train_dataset.hangs = fault == "dataset-hang"
        while fault == "hang":
            time.sleep(60)
        return super().training_step(model, inputs, *args, **kwargs)


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--output-dir", required=True)
    add("--steps", type=int, default=300)
    add("--save-steps", type=int, default=50)
    add("--logging-steps", type=int, default=5)
    add("--eval-steps", type=int, default=25)
    add("--learning-rate", type=float, default=5e-3)
    add("--warmup-steps", type=int, default=10)
    add("--seed", type=int, default=0)
    add("--step-seconds", type=float, default=0.0, help="sleep before each step")
    add("--resume", nargs="?", const=True, help="checkpoint folder (default: latest)")
    add("--callback", action="store_true", help="add WatcherCallback")
    add("--callback-on-rank", type=int, help="add it on this rank alone")
    add("--hold-after", type=int, help="wait after this step, so that a test cannot be too late")
    add("--until", type=Path, help="the path whose appearance ends that wait")
    add("--save-strategy", default="steps")
    add("--save-total-limit", type=int)
    add("--fault", choices=FAULTS, default="none")
    add("--fault-step", type=int, default=173, help="first step the fault affects")
    add("--patience", type=int, help="stop early after this many evals with no gain")
    add("--log-tokens", action="store_true", help="log tokens, runtime and tokens/s")
    add("--no-nan-filter", action="store_true", help="log a NaN loss as NaN")
    add("--report-to", default="none")
    add("--save-state", action="store_true", help="write the state to the run root")
    return parser.parse_args(arguments)


def make_trainer(options: argparse.Namespace) -> FaultyTrainer:
    torch.set_num_threads(1)
    set_seed(options.seed)
    config = GPT2Config(
        vocab_size=VOCAB,
        n_positions=LENGTH,
        n_embd=32,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    arguments = TrainingArguments(
        output_dir=options.output_dir,
        max_steps=options.steps,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=64,
        learning_rate=options.learning_rate,
        warmup_steps=options.warmup_steps,
        logging_steps=options.logging_steps,
        eval_strategy="steps",
        eval_steps=options.eval_steps,
        save_strategy=options.save_strategy,
        save_steps=options.save_steps,
        save_total_limit=options.save_total_limit,
        metric_for_best_model="eval_loss" if options.patience else None,
        logging_nan_inf_filter=not options.no_nan_filter,
        include_num_input_tokens_seen=options.log_tokens,
        seed=options.seed,
        use_cpu=True,
        disable_tqdm=True,
        report_to=options.report_to,
    )
    trainer = FaultyTrainer(
        options,
        model=GPT2LMHeadModel(config),
        args=arguments,
        train_dataset=Rows(make_rows(2048, options.seed)),
        eval_dataset=make_rows(128, options.seed + 1),
    )
    if options.patience:
        trainer.add_callback(EarlyStoppingCallback(options.patience))
    if options.callback or options.callback_on_rank == arguments.process_index:
        from watcher.callback import WatcherCallback  # otherwise this runs without watcher

        trainer.add_callback(WatcherCallback())
    return trainer


def main() -> None:
    options = parse_options()
    trainer = make_trainer(options)
    trainer.train(resume_from_checkpoint=options.resume)
    rank, ranks = trainer.args.process_index, trainer.args.world_size
    print(f"rank {rank} of {ranks} ended at step {trainer.state.global_step}", flush=True)
    if options.save_state:
        trainer.save_state()


if __name__ == "__main__":
    main()
