"""Runs the shared scorer at several seeds, and fails if a detection target is missed."""

import json
import subprocess
import sys
from pathlib import Path

SCORER = Path(__file__).parents[2] / "shared/bench/score.py"
SEEDS = range(10)


def main():
    met = True
    for seed in SEEDS:
        command = [sys.executable, SCORER, "--watcher", f"{sys.executable} -m watcher", "-v"]
        output = subprocess.check_output([*command, "--seed", str(seed)], text=True)
        print(f"seed {seed}:\n{output}", end="", flush=True)
        score = json.loads(output.splitlines()[-1])
        met &= (
            score["caught"] == score["faults"]
            and score["false_alarms"] <= 1
            and score["incidents"] <= 68
            and score["planted_caught"] >= 0.98 * score["planted"]
        )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
