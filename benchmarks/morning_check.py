"""The list and `status` on what the real daemon made of 10,000 runs."""

import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import (
    WATCHER,
    at_most,
    cpu_of,
    exit_status,
    least_seconds,
    scaled,
)
from tests.support import morning
from tests.support.daemon import Daemon
from tests.support.views import fetch, spare_port

RUNS = scaled(10_000)
REPEATS = 5
ROUTES = ("/", "/?show=all&page=100", "/?q=run-09", "/api/v1/runs?page=1", "/api/v1/runs")


def measure(daemon, port):
    print(f"{RUNS:,} runs")
    for route in ROUTES:
        size, before = len(fetch(port, route).body), cpu_of(daemon.process.pid)
        for _ in range(REPEATS):
            fetch(port, route)
        cpu = (cpu_of(daemon.process.pid) - before) / REPEATS
        at_most(0.5, cpu, " s", f"GET {route}, {size / 1000:,.0f} kB")
        if not route.startswith("/api/"):
            at_most(200, size / 1000, " kB", "that page")
    for form in ("text", "json"):
        command = [*WATCHER, "status", "--config", daemon.config, "--format", form]
        at_most(0.5, *least_seconds(command, repeats=REPEATS), " s", f"`status` as {form}")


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
    sys.exit(exit_status())
