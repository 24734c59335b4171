"""Writes run folders as Trainer does."""

import json
import math
import os
import random
from pathlib import Path

EVERY = 5


def history(until, *, nan_at=None, spike_at=None, seed=0):
    """A row every five steps of a loss that falls smoothly, with a fault if asked."""
    rng, rows = random.Random(seed), []
    for step in range(EVERY, until + 1, EVERY):
        loss = (1.2 + 2 * math.exp(-step / 30)) * (1 + rng.gauss(0, 0.01))
        row = {"epoch": step / 1000, "grad_norm": 1.0, "loss": loss, "step": step}
        if nan_at is not None and step >= nan_at:
            row.update(loss=0.0, grad_norm=math.nan)
        elif step == spike_at:
            row.update(loss=loss * 4)
        rows.append(row)
    return rows


def state_text(rows, max_steps=1000):
    state = {"global_step": rows[-1]["step"], "log_history": rows, "max_steps": max_steps}
    return json.dumps(state, indent=2, sort_keys=True) + "\n"


def save(run, step, *, max_steps=1000, at=None, rows=None, **faults):
    """Write `checkpoint-<step>`, and return its state file."""
    folder = Path(run, f"checkpoint-{step}")
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / "trainer_state.json"
    (folder / "model.safetensors").write_bytes(b"weights of step %d" % step)
    file.write_text(state_text(rows or history(step, **faults), max_steps))
    if at is not None:
        for path in (*folder.iterdir(), folder, run):
            os.utime(path, (at, at))
    return file
