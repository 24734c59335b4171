"""The list and `status` on what the real daemon made of 10,000 runs."""

import os
import resource
import sys
import tempfile
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, run

from benchmarks.history import cpu_of
from tests.support import morning
from tests.support.daemon import Daemon
from tests.support.views import fetch, spare_port

RUNS = 10_000
REPEATS = 5
ROUTES = ("/", "/?show=all&page=100", "/?q=run-09", "/api/v1/runs?page=1", "/api/v1/runs")


def children_cpu():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(daemon, port):
    print(f"{RUNS:,} runs, mean of {REPEATS}. Targets: under 0.5 s of CPU, a page under 200 kB")
    for route in ROUTES:
        size, before = len(fetch(port, route).body), cpu_of(daemon.process.pid)
        for _ in range(REPEATS):
            fetch(port, route)
        cpu = (cpu_of(daemon.process.pid) - before) / REPEATS
        print(f"  GET {route}: {cpu:.2f} s of CPU, {size / 1000:,.0f} kB")
    # An installed package has its bytecode, whatever this shell says. The first call writes it.
    installed = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(daemon.folder / "pyc")}
    for options in ([], ["--format", "json"]):
        command = [sys.executable, "-m", "watcher", "status", "--config", daemon.config, *options]
        status = partial(run, command, env=os.environ | installed, stdout=DEVNULL, check=True)
        status()
        before = children_cpu()
        for _ in range(REPEATS):
            status()
        cpu = (children_cpu() - before) / REPEATS
        print(f"  {' '.join(['watcher status', *options])}: {cpu:.2f} s of CPU, start-up included")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        port = spare_port()
        # No second scan, whose cost would be counted as the page's.
        daemon = Daemon(
            Path(scratch), scan_interval="1h", http={"listen": f"127.0.0.1:{port}", "token": "key"}
        )
        morning.build(daemon.runs, RUNS - len(morning.FAULTY + morning.HEALTHY))
        with daemon:
            morning.wait_until_scanned(daemon, timeout=900)
            measure(daemon, port)
