"""The share of a step that the guard on updates takes, on the tests' small CPU model.

Run from the repository root: `python -m benchmarks.guard_cost`. Exits 1 at 2% or more, or if a
training with no plan has a guard.

Two whole runs differ by more than 2% on a shared machine, so this times the inside of the guard
against the rest of the same run.
"""

import sys
import tempfile
import time
from pathlib import Path

from tests.support.injected import Jobs
from tests.support.train import make_trainer, parse_options
from watcher.launcher.injected.records import Plan, Training

STEPS, TARGET = 500, 0.02


def measure():
    """Returns the CPU seconds of a step that are inside the guard, and those outside it."""
    from transformers import PrinterCallback

    guard, spent = sys.modules["_watcher_job.updates"].Guard, [0.0]

    def timed(function, sign):
        def call(*given, **named):
            began = time.thread_time()
            result = function(*given, **named)
            spent[0] += sign * (time.thread_time() - began)
            return result

        return call

    def without_the_original(method):
        return timed(lambda it, original, *a, **k: method(it, timed(original, -1), *a, **k), +1)

    for name in ("_training_step", "_clip", "_update"):
        setattr(guard, name, without_the_original(getattr(guard, name)))
    flags = f"--output-dir out --save-strategy no --steps {STEPS}"
    trainer = make_trainer(parse_options(flags.split()))
    trainer.args.eval_strategy = "no"
    trainer.remove_callback(PrinterCallback)
    began = time.thread_time()
    trainer.train()
    return spent[0] / STEPS, (time.thread_time() - began - spent[0]) / STEPS


def main():
    with tempfile.TemporaryDirectory() as folder:
        jobs = Jobs(Path(folder).resolve())
        ((before, _),) = jobs.launch(measure)
        ((inside, outside),) = jobs.launch(
            measure, Plan(Training(f"{jobs.folder}/out"), drop_budget=9)
        )
        jobs.close()
    print(f"before a fault: {before * 1e6:.0f} us in the guard")
    print(
        f"after one: {inside * 1e6:.0f} us in the guard, {outside * 1e3:.1f} ms in the step:",
        end="",
    )
    print(f" {inside / outside:.2%}")
    return int(before > 0 or inside / outside >= TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
