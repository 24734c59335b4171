"""The CPU time of `check` on 100,000 rows against losslint: of a fine-tune, and of GRPO."""

import math
import random
import sys
import tempfile
from pathlib import Path

from benchmarks.history import BIN, process_cpu, rows, write

COUNT, REPEATS = 100_000, 5


def grpo_rows(count):
    """The keys that TRL's GRPOTrainer logs."""
    rng, history, tokens = random.Random(0), [], 0.0
    for step in range(1, count + 1):
        reward = 0.8 - 0.6 * math.exp(-step / 20_000) + rng.gauss(0, 0.05)
        length, spread = rng.gauss(300, 20), rng.uniform(0.2, 0.4)
        tokens += round(16 * length)
        lengths = {"mean": length, "min": length // 3, "max": length // 0.6}
        row = {
            "step": step,
            "epoch": step / 40_000,
            "loss": rng.gauss(0, 0.02),
            "grad_norm": rng.lognormvariate(-1, 0.2),
            "learning_rate": 1e-6 * (1 - step / 10**7),
            "num_tokens": tokens,
            "step_time": rng.gauss(8, 0.3),
            "reward": reward,
            "reward_std": spread,
            "rewards/accuracy/mean": reward,
            "rewards/accuracy/std": spread,
            "frac_reward_zero_std": rng.randrange(4) / 8,
            "kl": rng.lognormvariate(-4, 0.3),
            "entropy": rng.gauss(0.6, 0.05),
            "completions/clipped_ratio": rng.randrange(2) / 16,
        }
        for name, value in lengths.items():
            row[f"completions/{name}_length"] = row[f"completions/{name}_terminated_length"] = value
        for name in ("low_mean", "low_min", "high_mean", "high_max", "region_mean"):
            row[f"clip_ratio/{name}"] = 0.0
        history.append(row)
    return history


def is_faster(name, file):
    """Other work on the machine only adds CPU time, so the least of several runs is taken."""
    programs = [sys.executable, "-m", "watcher"], [BIN / "losslint"]
    costs = [[process_cpu(*each, "check", file) for each in programs] for _ in range(REPEATS)]
    ours, theirs = map(min, zip(*costs, strict=True))
    print(f"{name}, {COUNT:,} rows: {ours:.2f} s of CPU (target: below losslint, {theirs:.2f} s)")
    return ours < theirs


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        kinds = {"fine-tune": rows, "GRPO": grpo_rows}
        met = [is_faster(k, write(Path(scratch, k), make(COUNT))) for k, make in kinds.items()]
    sys.exit(not all(met))
