"""A folder as it looks in the morning: many runs that ended a month ago, and six live ones."""

import contextlib
import time

from tests.support.runs import history, save
from tests.support.waiting import wait_for
from watcher.store.errors import StateError

MONTH = 30 * 86400
FAULTY = ["qwen/sft/lr3e-4/seed0", "qwen/sft/lr3e-4/seed1", "whisper/large"]
HEALTHY = ["llama/sft/lr1e-4/seed0", "qwen/sft/lr1e-4/seed0", "starcoder"]


def build(root, old_runs):
    """Of the old runs, two in five were left unfinished, and one of those had gone NaN."""
    now = time.time()
    sound, dead = history(300), history(300, nan_at=250)
    for n in range(old_runs):
        rows, max_steps = [(dead, 900), (sound, 900), *[(sound, 300)] * 3][n % 5]
        save(root / f"archive/run-{n:05}", 300, rows=rows, max_steps=max_steps, at=now - MONTH - n)
    faults = [{"nan_at": 260}, {"nan_at": 180}, {"spike_at": 300}, {}, {}, {}]
    for seed, (name, fault) in enumerate(zip(FAULTY + HEALTHY, faults, strict=True)):
        for step in (100, 200, 300):
            save(root / name, step, at=now - 60 - (300 - step) * 12, seed=seed, **fault)


def wait_until_scanned(daemon, timeout=120):
    def scanned():
        time.sleep(0.2)  # a reader holds up the daemon's commits
        with contextlib.suppress(StateError), daemon.store() as store:
            return store.health().swept_at

    wait_for(scanned, timeout=timeout)
