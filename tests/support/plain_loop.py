"""A loop with no framework: `plain_loop.py FOLDER NAME FAULT [--resume [PATH]]`.

It saves every 100 steps under NAME, which may hold `{step}`, and its first launch has the fault:
`nan`, `hang`, or `silent`, which is a crash with no loss printed.
"""

import itertools
import math
import os
import sys
import threading
import time
from pathlib import Path


def awkward_time():
    """Return the time in nanoseconds, such that `st_mtime` rounds it up and a division does not."""
    times = itertools.count(time.time_ns())
    return next(each for each in times if each // 10**9 + each % 10**9 * 1e-9 > each / 1e9)


folder, name, fault, *resume = sys.argv[1:]
Path(folder).mkdir(exist_ok=True)
saves = sorted(Path(folder).iterdir())
start = int(Path(resume[1] if resume[1:] else saves[-1]).read_text()) if resume else 0
print("starting after", start, flush=True)
for step in range(start + 1, 401):
    is_broken = not resume and step > 230
    if is_broken and fault == "hang":
        threading.Event().wait()
    if is_broken and fault == "silent":
        raise RuntimeError("CUDA error: unknown error")
    if step % 10 == 0 and fault != "silent":
        loss = math.nan if is_broken else 1 + 3 * 0.99**step
        print(f"step {step}/400: loss {loss:.4f}", flush=True)
        time.sleep(0.05)
    if step % 100 == 0:
        Path(folder, "part").write_text(str(step))
        os.utime(Path(folder, "part"), ns=(0, awkward_time()))
        Path(folder, "part").replace(Path(folder, name.format(step=step)))
