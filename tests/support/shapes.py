"""Training scripts in the shapes that people write: `shapes.py SHAPE FOLDER`, for `watcher run`."""

import sys
import time
from pathlib import Path

import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

torch.set_num_threads(1)


def rows(count, seed=0, choices=3):
    """Each token has so many likely successors."""
    rng = torch.Generator().manual_seed(seed)
    ids = torch.randint(64, (count, 16), generator=rng)
    for i in range(1, 16):
        ids[:, i] = (ids[:, i - 1] * 5 + torch.randint(choices, (count,), generator=rng) * 7) % 64
    return [{"input_ids": row, "labels": row} for row in ids]


def model():
    set_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return iter(self.examples)


class At(TrainerCallback):
    def __init__(self, step, do):
        self.step, self.do = step, do

    def on_step_end(self, args, state, control, model=None, **_):
        if state.global_step == self.step:
            self.do(model)


def train(folder, data, *callbacks, net=None, kind=Trainer, **options):
    usual = {"max_steps": 60, "learning_rate": 1e-2, "logging_steps": 5, "save_steps": 20}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}
    arguments = TrainingArguments(str(folder), **(usual | quiet | options))
    trainer = kind(net or model(), arguments, train_dataset=data, callbacks=list(callbacks))
    trainer.train()
    return trainer.model


def odd_but_healthy(folder):
    """A long benchmark between two steps, data that turns harder, and an exit on purpose."""

    def benchmark(_):
        for task in range(24):
            time.sleep(0.5)
            print("task", task, flush=True)

    data = Stream(rows(8 * 100) + rows(8 * 200, 1, choices=12))
    stop = At(250, lambda _: sys.exit(0))
    train(folder, data, At(30, benchmark), stop, max_steps=300, save_steps=50)


def turns_to_noise(folder):
    """From step 100 on, nothing can be learned, so the loss rises and stays up at any rate."""
    data = Stream(rows(8 * 100) + rows(8 * 100, 1, choices=64))
    train(folder, data, max_steps=200, save_steps=50, lr_scheduler_type="constant")


def two_stages_with_bad_batches(folder):
    class Picky(Trainer):
        def compute_loss(self, model, inputs, *more, **named):
            step = self.state.global_step + 1
            if step == 45:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
            loss = super().compute_loss(model, inputs, *more, **named)
            return loss * float("nan") if step == 27 else loss

    def wait_for_watcher(_):
        if not (folder / "second/_watcher-restarts").exists():
            time.sleep(600)

    first = train(folder / "first", rows(512), max_steps=30)
    print("weights", sum(each.sum().item() for each in first.parameters()), flush=True)
    train(folder / "second", rows(512, 1), At(41, wait_for_watcher), net=first, kind=Picky)


def sweep(folder):
    """The second trial is dead from its start, and would go on for ever."""

    def poison(net):
        next(net.parameters()).data.fill_(float("nan"))

    train(folder / "a", rows(512), learning_rate=1e-3)
    train(folder / "b", rows(512), At(3, poison), max_steps=10**6, save_steps=10**6)
    train(folder / "c", rows(512))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
