"""The real daemon on storage that sends no events and takes 5 ms for each metadata call.

It watches 1,000 runs, of which 100 are in progress and one of those hangs. The argument is the
watched path: `runs` (the default) or `runs/*`.
"""

import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

from benchmarks.measuring import (
    at_most,
    exit_status,
    scaled,
)
from tests.support.daemon import Daemon
from tests.support.loopback import confine
from tests.support.runs import history, save
from tests.support.storage_calls import shared_storage
from tests.support.waiting import wait_for

RUNS, IN_PROGRESS = scaled(1000), max(10, scaled(100))
DELAY = 0.005
INTERVAL = 0.5  # so that scans follow each other closely, and there are many to count
STALL_AFTER, HUNG_FOR = 3600, 3570
SCANS = 30
SETTLING_SCANS = 20  # folders that were only just written are listed once more


def build(root):
    histories, now = {step: history(step) for step in (100, 200, 300)}, time.time()
    for n in range(RUNS):
        name, ago, max_steps = (f"live-{n}", 0, 9999) if n < IN_PROGRESS else (f"old-{n}", 9e4, 300)
        for step, rows in histories.items():
            save(root / name, step, rows=rows, max_steps=max_steps, at=now - ago - 300 + step)
    save(root / "hung", 100, at=time.time() - HUNG_FOR)
    return time.time() + STALL_AFTER - HUNG_FOR


def calls_in_a_scan(record):
    """By the kind of run. Each scan asks about the folder that holds the runs twice in a row."""
    start = record.stat().st_size

    def scans():
        paths = record.read_text()[start:].splitlines()
        pairs = enumerate(pairwise(paths))
        begins = [n for n, (one, two) in pairs if one == two and one.endswith("/runs")]
        time.sleep(0.5)
        return len(begins) > SCANS and paths[begins[0] : begins[SCANS]]

    paths = wait_for(scans, timeout=300)
    return {kind: sum(f"/{kind}-" in path for path in paths) / SCANS for kind in ("live", "old")}


def seconds_to_alert(daemon, run, step, max_steps):
    start = time.time()
    save(daemon.runs / run, step, nan_at=step - 50, max_steps=max_steps)
    wait_for(lambda: any(f" {run}: non_finite" in title for title in daemon.alerts()), timeout=300)
    return time.time() - start


def measure(folder, watch):
    record, hurry = folder / "calls", folder / "hurry"
    prelude = partial(shared_storage, folder / "runs", DELAY, record, hurry)
    rules = {"stall": {"after": STALL_AFTER}}
    daemon = Daemon(folder, watch=watch, scan_interval=INTERVAL, rules=rules, prelude=prelude)
    stalls_at = build(daemon.runs)
    with daemon, daemon.store() as store:
        print(f"{RUNS} runs under {watch}, {DELAY * 1000:.0f} ms a metadata call, no file events")
        wait_for(lambda: any("hung: stall" in title for title in daemon.alerts()), timeout=900)
        print(
            f"  a stall, during the first reading: {time.time() - stalls_at:.0f} s after it is due"
        )
        hurry.touch()  # the rest of it would take minutes, and show nothing more
        wait_for(lambda: store.health().swept_at or time.sleep(1), timeout=900)
        time.sleep(SETTLING_SCANS * INTERVAL)
        calls = calls_in_a_scan(record)
        hurry.unlink()
        print(f"  calls a scan for a run in progress: {calls['live'] / IN_PROGRESS:.1f} (about 3)")
        print(f"  and for an ended one: {calls['old'] / (RUNS - IN_PROGRESS):.2f} (far fewer)")
        print(f"  NaN in a known run: {seconds_to_alert(daemon, 'live-7', 400, 9999):.1f} s")
        print(f"  NaN in a new run: {seconds_to_alert(daemon, 'new', 100, 9999):.1f} s")
        stalls_at = time.time() + 5
        save(daemon.runs / "hung-later", 100, at=stalls_at - STALL_AFTER)
        wait_for(lambda: any("later: stall" in title for title in daemon.alerts()), timeout=300)
        print(f"  a stall: {time.time() - stalls_at:.1f} s after it is due")
        hangs = sum("unreadable" in title for title in daemon.alerts())
        at_most(0, hangs, "", '"not answering" alerts')


if __name__ == "__main__":
    confine()
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), sys.argv[1] if sys.argv[1:] else "runs")
    sys.exit(exit_status())
