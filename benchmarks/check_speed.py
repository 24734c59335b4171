"""The CPU time of `check`: on state files against losslint, and on JSON Lines against `json`."""

import json
import math
import random
import sys
import tempfile
from pathlib import Path

from benchmarks.history import rows, write
from benchmarks.measuring import (
    BIN,
    WATCHER,
    at_most,
    exit_status,
    least_seconds,
    scaled,
)

STATE_ROWS, LINES = scaled(100_000), scaled(500_000)
LOAD_EACH_LINE = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"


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


def measure_state(name, file):
    ours, theirs = least_seconds([*WATCHER, "check", file], [BIN / "losslint", "check", file])
    print(f"{name}, a state file of {STATE_ROWS:,} rows: {ours:.2f} s; losslint {theirs:.2f} s")
    at_most(0.5, ours / theirs, "x", "against losslint")


def measure_lines(file):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows(LINES)))
    bare = [sys.executable, "-c", LOAD_EACH_LINE, file]
    ours, theirs = least_seconds([*WATCHER, "check", file], bare, repeats=2)
    print(f"{LINES:,} JSON Lines: {ours:.2f} s; `json.loads` of each {theirs:.2f} s")
    at_most(3, ours / theirs, "x", "against `json.loads`")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name, make in {"fine-tune": rows, "GRPO": grpo_rows}.items():
            measure_state(name, write(Path(scratch, name), make(STATE_ROWS)))
        measure_lines(Path(scratch, "metrics.jsonl"))
    sys.exit(exit_status())
