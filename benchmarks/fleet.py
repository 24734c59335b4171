"""The real daemon, at its default settings, on 1,000 runs that have all just saved."""

import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import (
    at_most,
    cpu_of,
    exit_status,
    megabytes_of,
    scaled,
)
from tests.support.daemon import Daemon
from tests.support.loopback import confine
from tests.support.runs import save
from tests.support.servers import MailServer, SlackServer
from tests.support.waiting import wait_for

OTHER_FILES = ("config.json", "optimizer.pt", "rng_state.pth", "scheduler.pt", "args.bin", "vocab")
RUNS, WINDOW = scaled(1000), max(10, scaled(60))
ALERTS = 3  # any more of one kind are a storm, and wait for a digest
WEIGHTS_BYTES = scaled(4 * 1024**3)


def build(root, count):
    first, now = root / "run-0000", time.time()
    for step in range(100, 1001, 100):
        file = save(first, step, max_steps=9999)
        for path in (file.parent / name for name in OTHER_FILES):
            path.write_text("stand-in")  # an empty one would be a `bad_checkpoint`
        written = now - (1000 - step) * 6  # a save every ten minutes
        for path in (*file.parent.iterdir(), file.parent):
            os.utime(path, (written, written))
    for n in range(1, count):
        shutil.copytree(first, root / f"run-{n:04}")  # with its times


def busy_percent(daemon, work=lambda: None):
    before, start = cpu_of(daemon.process.pid), time.monotonic()
    work()
    time.sleep(max(0, start + WINDOW - time.monotonic()))
    return 100 * (cpu_of(daemon.process.pid) - before) / (time.monotonic() - start)


def write_weights(run):
    file = run / "checkpoint-1100/model.safetensors"
    file.parent.mkdir()
    with file.open("wb", buffering=0) as weights:
        chunk = bytes(16 * 1024)
        for _ in range(WEIGHTS_BYTES // len(chunk)):
            weights.write(chunk)
    file.unlink()
    file.parent.rmdir()


def time_alerts(daemon, count, servers):
    assert not daemon.alerts(), "the fleet was meant to be healthy"
    rng, waits = random.Random(0), {name: [] for name in servers}
    for sent, n in enumerate(rng.sample(range(count), ALERTS)):
        time.sleep(rng.uniform(1, 2))
        start = time.time()
        save(daemon.runs / f"run-{n:04}", 1100, nan_at=1050, max_steps=9999)
        for name, server in servers.items():
            wait_for(lambda server=server, sent=sent: len(server.messages) > sent)
            waits[name].append(server.messages[sent].at - start)
    for name, each in waits.items():
        at_most(1, max(each), " s", f"from the file to {name}, worst of {ALERTS}")


def measure(folder, count):
    with MailServer() as mail, SlackServer() as slack:
        daemon = Daemon(
            folder,
            scan_interval="10s",
            notify=[mail.url, slack.url],
            environment={"TEST_SLACK_PORT": str(slack.port)},
        )
        build(daemon.runs, count)
        with daemon, daemon.store() as store:
            wait_for(lambda: store.health().swept_at, timeout=600)
            assert len(store.runs()) == count
            pid = daemon.process.pid
            print(f"{count:,} runs of 10 checkpoints: start and first scan {cpu_of(pid):.1f} s")
            time.sleep(15)
            at_most(2, busy_percent(daemon), "%", "idle, of a core")
            at_most(200, megabytes_of(pid), " MB", "memory")
            writing = busy_percent(daemon, lambda: write_weights(daemon.runs / "run-0000"))
            print(f"  while {WEIGHTS_BYTES / 1e9:.1f} GB of weights are written: {writing:.2f}%")
            time_alerts(daemon, count, {"Slack": slack, "mail": mail})


if __name__ == "__main__":
    confine()
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), RUNS)
    sys.exit(exit_status())
