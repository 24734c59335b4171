"""`watcher demo`: recorded runs of the real Trainer, replayed past the real daemon."""

import argparse
import json
import logging
import tempfile
import threading
import time
from functools import partial
from importlib import resources
from pathlib import Path

from watcher.cli.daemon import serve, show
from watcher.config.load import load_config
from watcher.daemon import logs
from watcher.daemon.loop import Daemon
from watcher.model.message import Message
from watcher.model.observation import STATE_FILE

RUNS = ("healthy", "nan", "spike", "diverge", "overfit", "hang")
_MAX_STEPS, _SAVE_STEPS = 300, 50
_SAVE_SECONDS = 1.5
_STALL_SECONDS = 8
_LONGEST_SECONDS = 50.0


def run(args: argparse.Namespace) -> int:
    logs.configure(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="watcher-demo-") as folder:
        config = Path(folder, "watcher.yaml")
        config.write_text(json.dumps(_config(args.http)))  # JSON is YAML
        runs = Path(folder, "runs")
        runs.mkdir()
        over, hang_seen = threading.Event(), threading.Event()

        def tell(message: Message) -> None:
            show(message)
            if message.rule == "stall":
                hang_seen.set()

        def direct() -> None:
            deadline = time.monotonic() + _LONGEST_SECONDS
            try:
                _replay(runs, over)
                (over if args.http else hang_seen).wait(deadline - time.monotonic())
            finally:
                daemon.stop()

        daemon = Daemon(partial(load_config, str(config)), tell)
        print(f"Replaying {len(RUNS)} recorded training runs: {', '.join(RUNS)}.")
        print("Each message below would go to Slack or email. The demo sends nothing.")
        if args.http:
            print(f"The status page is at http://{args.http}/ for {_LONGEST_SECONDS:.0f} seconds.")
        director = threading.Thread(target=direct)
        director.start()
        try:
            code = serve(daemon, reload_on_hangup=False)
        finally:
            over.set()
            hang_seen.set()
            director.join()
    if code == 0:
        print("\nThat is the demo. To watch your own runs: watcher watch DIR")
    return code


def _config(listen: str | None) -> dict[str, object]:
    # Two broken runs are cut short, so that they never finish; they must not seem to hang.
    return {
        "watch": [
            {"path": "runs", "rules": {"stall": {"after": "1h"}}},
            {"path": "runs/hang", "rules": {"stall": {"after": f"{_STALL_SECONDS}s"}}},
        ],
        "state_dir": "state",
        "scan_interval": "0.5s",
        **({"http": {"listen": listen}} if listen else {}),
    }


def _replay(runs: Path, over: threading.Event) -> None:
    recorded = resources.files("watcher.cli") / "demo_runs"
    histories = {name: json.loads((recorded / f"{name}.json").read_text()) for name in RUNS}
    for step in range(_SAVE_STEPS, _MAX_STEPS + 1, _SAVE_STEPS):
        if over.wait(_SAVE_SECONDS):
            return
        for name, history in histories.items():
            if history[-1]["step"] >= step:
                rows = [row for row in history if row["step"] <= step]
                state = {"global_step": step, "log_history": rows, "max_steps": _MAX_STEPS}
                checkpoint = runs / name / f"checkpoint-{step}"
                checkpoint.mkdir(parents=True)
                (checkpoint / STATE_FILE).write_text(json.dumps(state, indent=2))
