"""`watcher demo`: recorded runs of the real Trainer, replayed past the real watcher."""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

from watcher.cli import demo_job
from watcher.cli.daemon import serve, show
from watcher.cli.demo_job import MAX_STEPS, SAVE_STEPS
from watcher.config.load import load_config
from watcher.daemon import own_log
from watcher.daemon.service import Daemon
from watcher.model.message import Message
from watcher.web.token import new_token

RUNS = ("healthy", "nan", "spike", "diverge", "overfit", "hang")
_SAVE_SECONDS = 1.5
_STALL_SECONDS = 8
_LONGEST_SECONDS = 50.0


def run(args: argparse.Namespace) -> int:
    own_log.configure(logging.ERROR)
    deadline = time.monotonic() + _LONGEST_SECONDS
    with tempfile.TemporaryDirectory(prefix="watcher-demo-") as folder:
        if code := _heal(Path(folder)):
            return code
        config, token = Path(folder, "watcher.yaml"), new_token().reveal()
        config.write_text(json.dumps(_config(args.http, token)))  # JSON is YAML
        runs = Path(folder, "runs")
        runs.mkdir()
        over, hang_seen = threading.Event(), threading.Event()

        def tell(message: Message) -> None:
            show(message)
            if message.rule == "stall":
                hang_seen.set()

        def direct() -> None:
            try:
                _replay(runs, over)
                (over if args.http else hang_seen).wait(deadline - time.monotonic())
            finally:
                daemon.stop()

        daemon = Daemon(partial(load_config, str(config)), tell)
        print(f"\n2. The daemon watches {len(RUNS)} recorded runs: {', '.join(RUNS)}.")
        if args.http:
            left = deadline - time.monotonic()
            print(f"For {left:.0f} seconds, the page is at http://{args.http}/?token={token}")
        director = threading.Thread(target=direct)
        director.start()
        try:
            code = serve(daemon, reload_on_hangup=False)
        finally:
            over.set()
            hang_seen.set()
            director.join()
    if code == 0:
        print("\nThat is the demo. For your own run: watcher run -- python train.py")
        print("For runs that are already going: watcher watch DIR")
    return code


def _heal(folder: Path) -> int:
    print("Each message below would go to Slack or email. The demo sends nothing.")
    print("\n1. `watcher run --restarts 1` heals a recorded run that goes to NaN.\n", flush=True)
    config = folder / "run.yaml"
    config.write_text("state_dir: state\n")
    python = [sys.executable, "-P", "-m"]
    this_watcher = {"PYTHONPATH": str(Path(__file__).parents[2])}  # installed or not
    watcher = [*python, "watcher", "run", "--config", str(config), "--restarts", "1"]
    job = [*python, demo_job.__name__, str(folder / "tonight")]
    return subprocess.call(
        [*watcher, "--", *job], stderr=subprocess.STDOUT, env=os.environ | this_watcher
    )


def _config(listen: str | None, token: str) -> dict[str, object]:
    # Two broken runs are cut short, so that they never finish; they must not seem to hang.
    return {
        "watch": [
            {"path": "runs", "rules": {"stall": {"after": "1h"}}},
            {"path": "runs/hang", "rules": {"stall": {"after": f"{_STALL_SECONDS}s"}}},
        ],
        "state_dir": "state",
        "scan_interval": "0.5s",
        **({"http": {"listen": listen, "token": token}} if listen else {}),
    }


def _replay(runs: Path, over: threading.Event) -> None:
    histories = {name: demo_job.recorded(name) for name in RUNS}
    for step in range(SAVE_STEPS, MAX_STEPS + 1, SAVE_STEPS):
        if over.wait(_SAVE_SECONDS):
            return
        for name, history in histories.items():
            if history[-1]["step"] >= step:
                demo_job.save(runs / name, history, step)
