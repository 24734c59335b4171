"""The share of training time that the callback takes, on the tests' small CPU model.

Run from the repository root: `python -m benchmarks.callback_cost`. Exits 1 at 1% or more.

Two whole runs differ by far more than 1% on a shared machine, so this times the inside of the
callback against the rest of the same run. Evaluation and saving are off, which leaves the
shortest steps to compare with.
"""

import argparse
import tempfile
import time

from transformers import PrinterCallback, TrainerCallback

from tests.support.train import make_trainer, parse_options
from watcher.callback import WatcherCallback

TARGET = 0.01
CLOCKS = {"CPU": time.thread_time, "wall": time.perf_counter}


def timed(hook, spent):
    def call(*args, **kwargs):
        cpu, wall = time.thread_time(), time.perf_counter()
        hook(*args, **kwargs)
        spent["wall"] += time.perf_counter() - wall
        spent["CPU"] += time.thread_time() - cpu

    return call


def measure(steps, logging_steps):
    """By clock: seconds a step inside the callback, and outside it."""
    spent = dict.fromkeys(CLOCKS, 0.0)
    callback = WatcherCallback()
    for name in dir(TrainerCallback):
        if name.startswith("on_") and name in vars(WatcherCallback):
            setattr(callback, name, timed(getattr(callback, name), spent))
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--steps {steps} --logging-steps {logging_steps} --eval-steps {steps + 1}"
        options = parse_options(["--output-dir", folder, "--save-strategy", "no", *flags.split()])
        trainer = make_trainer(options)
        trainer.args.eval_strategy = "no"
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(callback)
        before = {name: clock() for name, clock in CLOCKS.items()}
        trainer.train()
        total = {name: clock() - before[name] for name, clock in CLOCKS.items()}
    return {name: (spent[name] / steps, (total[name] - spent[name]) / steps) for name in CLOCKS}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--logging-steps", type=int, default=5)
    options = parser.parse_args()
    result = measure(options.steps, options.logging_steps)
    for name, (inside, outside) in result.items():
        print(
            f"{name:>4} time: {inside * 1e6:.0f} us in the callback, "
            f"{outside * 1e3:.1f} ms in the step: {inside / outside:.2%}"
        )
    inside, outside = result["CPU"]
    return int(inside / outside >= TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
