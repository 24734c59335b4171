"""`watcher why` on logs of 1 GB, and on the labelled public logs if they are there."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import (
    at_most,
    exit_status,
    scaled,
)
from tests.support.job_logs import OOM, bar, raised

SIZE = scaled(10**9)
FILLINGS = {
    "progress bars": bar(0, 900),
    "tracebacks of 512 ranks": "".join(raised(OOM, f"[rank{n}]: ") for n in range(512)),
    "logged rows": "{'loss': 1.25, 'word_error_rate': 0.3, 'gpu_memory(GiB)': 61.5}\n",
    "warnings": "[W101 CUDACachingAllocator.cpp:495] memory mapping failed with OOM on device 0\n",
}


def measure(log):
    """The cause, seconds of CPU and megabytes."""
    command = [sys.executable, "-m", "watcher", "why", log, "--format", "json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        answer = json.loads(process.stdout.read())
        usage = os.wait4(process.pid, 0)[2]
    return answer["cause"], usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def main():
    for name, filling in FILLINGS.items():
        block = (filling * (2**20 // len(filling) + 1)).encode()
        with tempfile.NamedTemporaryFile(suffix=".out") as log:
            while log.tell() < SIZE:
                log.write(block)
            log.write(raised(OOM).encode())
            log.flush()
            cause, cpu, memory = measure(log.name)
        assert cause == "gpu_memory", cause
        print(f"{SIZE / 1e9:g} GB of {name}")
        at_most(1, cpu, " s", "time")
        at_most(100, memory, " MB", "memory")
    scorer = Path(__file__).parents[2] / "shared/bench/causes.py"
    if scorer.exists():
        subprocess.run([sys.executable, scorer, "--watcher", f"{sys.executable} -m watcher"])
    return exit_status()


if __name__ == "__main__":
    raise SystemExit(main())
