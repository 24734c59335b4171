"""The real daemon, confined to loopback.

`Stepped` turns its loop in the test's own process, with a clock that the test can move. `Daemon`
is a child process, for signals, kills, systemd, and work that goes on while the test waits.
"""

import gc
import io
import json
import os
import pickle
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout
from pathlib import Path

import yaml
from structlog.testing import capture_logs

from tests.support import daemon_process
from tests.support.clocks import MovableClock
from tests.support.preludes import QUICK
from tests.support.waiting import wait_for
from watcher.cli.main import main
from watcher.config.load import load_config
from watcher.daemon.loop import Loop
from watcher.store.store import Store

REPOSITORY = Path(__file__).parents[2]
WATCHER = [sys.executable, "-m", "tests.support.loopback"]
_NEED_NO_PROCESS = {
    "ack",
    "check",
    "incidents",
    "last-good",
    "rollback",
    "silence",
    "status",
    "why",
}


def watcher(*arguments, cwd=REPOSITORY, **options):
    """Run one command to its end: in this process, unless it or the options need another."""
    arguments = list(map(str, arguments))
    if options or not arguments or arguments[0] not in _NEED_NO_PROCESS:
        return _in_a_process(arguments, cwd=cwd, **options)
    out, err = (io.TextIOWrapper(io.BytesIO(), encoding="utf-8") for _ in range(2))
    with chdir(cwd), redirect_stdout(out), redirect_stderr(err), ExitStack() as after:
        after.callback(gc.unfreeze)
        after.callback(gc.enable)
        try:
            code = main(arguments)
        except SystemExit as exit_:
            code = exit_.code
    return subprocess.CompletedProcess(
        arguments, code, *(each.detach().getvalue().decode() for each in (out, err))
    )


def _in_a_process(arguments, **options):
    command = [*WATCHER, *arguments]
    options = {"text": True, "timeout": 120, **options}
    environment = options.pop("env", None) or os.environ
    options["env"] = {**environment, "PYTHONPATH": str(REPOSITORY)}  # for any `cwd`
    return subprocess.run(command, capture_output=True, check=False, **options)


def titles(server):
    return [message.title for message in server.messages]


def split_title(title):
    """A title up to its step, and that step if it has one."""
    what, *step = re.split(r" (?:at|since) step (\d+).*", title)
    return what, int(step[0]) if step else None


def recorder(file, *rules):
    """A `command` that appends each incident to a file."""
    script = "import sys; open(sys.argv[1], 'a').write(sys.stdin.read().strip() + chr(10))"
    return {"run": [sys.executable, "-c", script, str(file)], "rules": list(rules)}


class _Watcher:
    """Watches `folder/runs`. Keyword arguments are config keys. Use it in a `with`."""

    def __init__(self, folder, **config):
        self.folder = Path(folder)
        self.runs = self.folder / "runs"
        self.runs.mkdir(parents=True, exist_ok=True)
        self.config = self.folder / "watcher.yaml"
        self.state_dir = self.folder / "state"
        self.configure(**config)

    def configure(self, **config):
        defaults = {"watch": [str(self.runs)], "state_dir": "state", "scan_interval": "0.2s"}
        self.config.write_text(yaml.safe_dump(defaults | config))

    def logged(self, event=None):
        return [each for each in self._log() if event in (None, each["event"])]

    def alerts(self):
        """The title of every message, as logged."""
        return [each["event"] for each in self.logged() if "kind" in each]

    def store(self):
        return Store(str(self.state_dir), role="reader")

    def status(self, name):
        with self.store() as store:
            return next((each for each in store.runs() if each.name == name), None)

    def wait_for_step(self, name, step):
        self.wait_for(lambda: (status := self.status(name)) and status.step == step)

    def catch_up(self):
        """Wait until all that is on disk is judged, acted on and delivered.

        After that, silence means silence.
        """
        with self.store() as store:
            for _ in range(2):  # the second look sees the jobs and the actions of the first
                self.look()
                self.wait_for(lambda: not store.actions(after=0))
            self.wait_for(lambda: not any(each.waiting for each in store.health().destinations))

    def __enter__(self):
        return self.start()


class Stepped(_Watcher):
    """Nothing is judged unless the test calls `look`, `advance`, `catch_up` or a `wait_for`."""

    def __init__(self, folder, **config):
        super().__init__(folder, **config)
        self.clock = MovableClock()
        self.loop = None
        self._logs = []
        self._running = ExitStack()

    def start(self):
        settings = load_config(str(self.config))
        with ExitStack() as stack:
            self._logs.append(stack.enter_context(capture_logs()))
            self.loop = stack.enter_context(Loop(settings, clock=self.clock, timing=QUICK))
            self._running = stack.pop_all()
        return self

    def stop(self):
        self._running.close()

    def reload(self):
        self.loop.apply(load_config(str(self.config)))

    def wait_for(self, condition):
        def turn():
            self.loop.turn(0.01)
            return condition()

        return condition() or wait_for(turn, pause=0)

    def look(self):
        """Judge all that is on disk."""
        self.loop.look_now()
        self.wait_for(lambda: not self.loop.is_looking)

    def advance(self, seconds):
        """Judge what is on disk, let so much time pass, and judge again.

        File times do not move, so write later files with `at=daemon.clock.time()`.
        """
        self.look()
        self.look()
        self.clock.advance(seconds)
        self.look()

    def _log(self):
        return [entry for entries in self._logs for entry in entries]

    def __exit__(self, failure, *_):
        self.stop()
        if failure:
            print(*self.logged(), sep="\n")


class Daemon(_Watcher):
    wait_for = staticmethod(wait_for)

    def __init__(self, folder, *, environment=None, prelude=None, **config):
        """`prelude` is a function that the process calls first, to break the world around it."""
        super().__init__(folder, **config)
        self.log_file = self.folder / "daemon.log"
        self.process = None
        self._environment = environment or {}
        self._prelude = pickle.dumps(prelude).hex()

    def start(self):
        started = len(self.logged("started"))
        command = [sys.executable, "-m", daemon_process.__name__, "--config", self.config]
        with self.log_file.open("a") as log:
            self.process = subprocess.Popen(
                [*command, self._prelude],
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
        """Returns what the daemon logged of it."""
        return self._answer_to(signal.SIGHUP, "reload")

    def look(self):
        """Judge all that is on disk."""
        self._answer_to(signal.SIGUSR1, daemon_process.LOOKED)

    def _answer_to(self, number, event):
        def answers():
            return [each for each in self.logged() if each["event"].startswith(event)]

        before = len(answers())
        self.process.send_signal(number)
        return wait_for(lambda: answers()[before:])[-1]

    def _log(self):
        lines = self.log_file.read_text().split("\n")[:-1] if self.log_file.exists() else []
        return [json.loads(line) for line in lines if line.startswith("{")]

    def __exit__(self, failure, *_):
        if failure:
            print(self.log_file.read_text())
            self.kill()
        elif self.process.poll() is None:
            self.stop()
