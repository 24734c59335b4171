"""`watcher check` on printed output: its speed, and its memory at two sizes."""

import math
import random
import subprocess
import sys
import tempfile
from itertools import count
from pathlib import Path

from benchmarks.measuring import (
    WATCHER,
    at_least,
    at_most,
    cost,
    exit_status,
    scaled,
)

TOTAL = 10**7
FULL = "\N{FULL BLOCK}"


def loss(n, rng):
    return 2 + 8 / math.sqrt(n) + rng.gauss(0, 0.02)


def bar(n):
    return f"\r 41%|{FULL * 24}{' ' * 36}| {n}/{TOTAL} [{n // 60}:{n % 60:02}<12:34:56,  1.52it/s"


def every_step(n, rng):
    return (
        f"step {n:7d} | loss: {loss(n, rng):.6f} | lr 6.0000e-04"
        f" | norm: {rng.uniform(0.3, 0.5):.4f} | dt: {rng.uniform(500, 510):.2f}ms"
        f" | tok/sec: {rng.uniform(1e5, 2e5):.2f}\n"
    )


def trainer(n, rng):
    row = {"loss": round(loss(n, rng), 4), "grad_norm": rng.uniform(0.3, 0.5), "epoch": n / TOTAL}
    return f"{bar(n)}]" + (f"\r{' ' * 100}\r{row}\n{bar(n)}]" if n % 10 == 0 else "")


def names(n, rng):
    return f"step {n} loss {loss(n, rng):.4f} {''.join(rng.choices('abcdefgh', k=60))} 0.5\n"


def postfix(n, rng):
    """tqdm draws a bar for the count, and again for the postfix."""
    figures = f", loss={loss(n, rng):.4f}, lr=0.0006]"
    return bar(n - 1) + figures + bar(n) + figures


# The text for a step, and the MB to write. Bad input has no target for speed, only for memory.
LOGS = {
    "Trainer's rows among bars": (trainer, 60),
    "a loss on every bar": (postfix, 60),
    "a row on every line": (every_step, 30),
}
BAD_INPUT = {
    "one line": (lambda n, rng: "loss 1.5 " * 1000, 100),
    "binary": (lambda n, rng: rng.randbytes(9000).decode("latin-1"), 60),
    "a new name on every line": (names, 5),
}


def measure(text_of, size):
    """Return the cost of `check` on so many bytes."""
    rng = random.Random(0)
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        log.write(b"step 1 loss 9.9\nstep 2 loss 9.8\n" * (text_of not in (trainer, postfix)))
        for n in count(3):
            if log.write(text_of(n, rng).encode()) and log.tell() >= size:
                break
        log.flush()
        return cost(*WATCHER, "check", log.name, "--format", "json")


def main():
    for name, (text_of, megabytes) in (LOGS | BAD_INPUT).items():
        size = scaled(megabytes * 10**6)
        fifth, whole = measure(text_of, size / 5), measure(text_of, size)
        speed = size / 1e6 / whole.seconds
        print(f"{size / 1e6:g} MB of {name}: {speed:.1f} MB/s, {whole.megabytes:.0f} MB")
        if name in LOGS:
            at_least(10, speed, " MB/s", "speed")
        at_most(1.25, whole.megabytes / fifth.megabytes, "x", "memory against a fifth of it")
    scorer = Path(__file__).parents[2] / "shared/bench/printed.py"
    if scorer.exists():
        subprocess.run([sys.executable, scorer, "--watcher", f"{sys.executable} -m watcher"])
    return exit_status()


if __name__ == "__main__":
    raise SystemExit(main())
