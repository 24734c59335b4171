"""The real daemon as a child process, confined to loopback."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import yaml

from tests.support.runs import save
from tests.support.waiting import wait_for
from watcher.store.store import Store

REPOSITORY = Path(__file__).parents[2]
WATCHER = [sys.executable, "-m", "tests.support.loopback"]


def watcher(*arguments, **options):
    """Run one command to its end."""
    command = [*WATCHER, *map(str, arguments)]
    options = {"cwd": REPOSITORY, "text": True, "timeout": 120, **options}
    environment = options.pop("env", None) or os.environ
    options["env"] = {**environment, "PYTHONPATH": str(REPOSITORY)}  # for any `cwd`
    return subprocess.run(command, capture_output=True, check=False, **options)


def titles(server):
    return [message.title for message in server.messages]


def recorder(file, *rules):
    """A `command` that appends each incident to a file."""
    script = "import sys; open(sys.argv[1], 'a').write(sys.stdin.read().strip() + chr(10))"
    return {"run": [sys.executable, "-c", script, str(file)], "rules": list(rules)}


class Daemon:
    """Watches `folder/runs`. Keyword arguments are config keys. Use it in a `with`."""

    def __init__(self, folder, *, environment=None, prelude="", **config):
        """`prelude` is Python that the process runs first, to break the world around it."""
        self.folder = Path(folder)
        self.runs = self.folder / "runs"
        self.runs.mkdir(parents=True, exist_ok=True)
        self.config = self.folder / "watcher.yaml"
        self.state_dir = self.folder / "state"
        self.log_file = self.folder / "daemon.log"
        self.process = None
        self._environment = environment or {}
        self._prelude = prelude
        self._markers = 0
        self.configure(**config)

    def configure(self, **config):
        defaults = {"watch": [str(self.runs)], "state_dir": "state", "scan_interval": "0.2s"}
        self._sweeps_often = "scan_interval" not in config
        self.config.write_text(yaml.safe_dump(defaults | config))

    def start(self):
        started = len(self.logged("started"))
        launch = (
            f"{self._prelude}\nimport runpy; runpy.run_module({WATCHER[2]!r}, run_name='__main__')"
        )
        with self.log_file.open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-c", launch, "--config", str(self.config)],
                cwd=REPOSITORY,
                env=os.environ | self._environment,
                stderr=log,
            )
        wait_for(lambda: len(self.logged("started")) > started or self.process.poll() is not None)
        assert self.process.poll() is None, self.log_file.read_text()
        return self

    def stop(self):
        self.process.terminate()
        assert self.process.wait(60) == 0, self.log_file.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def reload(self):
        def outcomes():
            return [each for each in self.logged() if each["event"].startswith("reload")]

        before = len(outcomes())
        self.process.send_signal(signal.SIGHUP)
        wait_for(lambda: len(outcomes()) > before)
        return outcomes()[-1]

    def logged(self, event=None):
        lines = self.log_file.read_text().split("\n")[:-1] if self.log_file.exists() else []
        entries = [json.loads(line) for line in lines if line.startswith("{")]
        return [each for each in entries if event in (None, each["event"])]

    def alerts(self):
        """The title of every message, as logged."""
        return [each["event"] for each in self.logged() if "kind" in each]

    def store(self):
        return Store(str(self.state_dir), role="reader")

    def status(self, name):
        with self.store() as store:
            return next((each for each in store.runs() if each.name == name), None)

    def wait_for_step(self, name, step):
        wait_for(lambda: (status := self.status(name)) and status.step == step)

    def catch_up(self, root=None):
        """Wait until all that is on disk is judged and delivered, so that silence means silence."""
        for _ in range(2):  # the second sweep begins after all that the first one found
            self._markers += 1
            name = f"marker-{self.process.pid}-{self._markers}"
            save(self.folder / name, 5, max_steps=5, at=time.time() - 86400)
            marker = (self.folder / name).rename((root or self.runs) / name)
            self.wait_for_step(name, 5)
            if self._sweeps_often:  # only the end of a sweep shows that a run is gone
                marker.rename(self.folder / name)
                wait_for(lambda name=name: self.status(name) is None)
        with self.store() as store:
            wait_for(lambda: not any(each.waiting for each in store.health().destinations))

    def __enter__(self):
        return self.start()

    def __exit__(self, failure, *_):
        if failure:
            print(self.log_file.read_text())
            self.kill()
        elif self.process.poll() is None:
            self.stop()
