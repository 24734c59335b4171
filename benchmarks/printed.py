"""`watcher check` on printed output: its speed, and its memory at two sizes."""

import math
import os
import random
import subprocess
import sys
import tempfile
from itertools import count
from pathlib import Path

SIZES = (10**7, 10**8)
SPEED_TARGET, GROWTH_TARGET = 10.0, 1.25  # MB a second; memory at the larger size against the other
TOTAL = 10**7
FULL = "\N{FULL BLOCK}"


def loss(n, rng):
    return 2 + 8 / math.sqrt(n) + rng.gauss(0, 0.02)


def bar(n):
    return f"\r 41%|{FULL * 24}{' ' * 36}| {n}/{TOTAL} [{n // 60}:{n % 60:02}<12:34:56,  1.52it/s"


def every_step(n, rng):
    return (
        f"step {n:7d} | loss: {loss(n, rng):.6f} | lr 6.0000e-04 | norm: {rng.uniform(0.3, 0.5):.4f}"
        f" | dt: {rng.uniform(500, 510):.2f}ms | tok/sec: {rng.uniform(1e5, 2e5):.2f}\n"
    )


def trainer(n, rng):
    row = {"loss": round(loss(n, rng), 4), "grad_norm": rng.uniform(0.3, 0.5), "epoch": n / TOTAL}
    return f"{bar(n)}]" + (f"\r{' ' * 100}\r{row}\n{bar(n)}]" if n % 10 == 0 else "")


def names(n, rng):
    return f"step {n} loss {loss(n, rng):.4f} {''.join(rng.choices('abcdefgh', k=60))} 0.5\n"


# Each gives the text for a step. Bad input has no target for speed, only for memory.
LOGS = {
    "a row on every line": every_step,
    "a loss on every bar": lambda n, rng: f"{bar(n)}, loss={loss(n, rng):.4f}, lr=0.0006]",
    "Trainer's rows among bars": trainer,
}
BAD_INPUT = {
    "one line": lambda n, rng: "loss 1.5 " * 1000,
    "binary": lambda n, rng: rng.randbytes(9000).decode("latin-1"),
    "a new name on every line": names,
}


def measure(text_of, size):
    """Return the MB a second of CPU, the MB of memory, and the exit code."""
    rng = random.Random(0)
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        log.write("".join(every_step(n, rng) for n in range(1, 3)).encode() * (text_of is not trainer))
        for n in count(3):
            if log.write(text_of(n, rng).encode()) and log.tell() >= size:
                break
        log.flush()
        command = [sys.executable, "-m", "watcher", "check", log.name, "--format", "json"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
    return size / 1e6 / (usage.ru_utime + usage.ru_stime), usage.ru_maxrss / 1000, status >> 8


def main():
    missed = False
    for name, text_of in (LOGS | BAD_INPUT).items():
        (_, before, _), (speed, memory, code) = (measure(text_of, size) for size in SIZES)
        print(f"{name}: {speed:.1f} MB/s; {before:.0f} MB at 10 MB, {memory:.0f} MB at 100 MB")
        is_slow = name in LOGS and speed < SPEED_TARGET
        missed |= is_slow or memory > GROWTH_TARGET * before or code != 0
    scorer = Path(__file__).parents[2] / "shared/bench/printed.py"
    if scorer.exists():
        subprocess.run([sys.executable, scorer, "--watcher", f"{sys.executable} -m watcher"])
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
