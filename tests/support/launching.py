"""`watcher run` as a child process, confined to loopback."""

import os
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from tests.support.daemon import REPOSITORY, WATCHER
from tests.support.training import read_log
from tests.support.waiting import wait_for

PATIENCE = int(os.environ.get("P", 600))


def replay(run, *launches):
    """A command with no torch. Each launch does as its word says; the last word goes on holding."""
    return [sys.executable, "-m", "tests.support.replay", str(run), *launches]


def first_launch_only(command, flags, marker):
    """The command, with more flags the first time."""
    marker, command = shlex.quote(str(marker)), shlex.join(map(str, command))
    return ["sh", "-c", f"mkdir {marker} 2>&- && exec {command} {flags}; exec {command}"]


def start_steps(run):
    return [line["step"] for line in read_log(run, "start")]


class Launch:
    """Keyword arguments beyond `popen` are config keys. Leaving the `with` kills what is left."""

    def __init__(self, folder, command, flags="", /, *, environment=None, popen=None, **config):
        self.config = Path(folder, "run.yaml")
        self.config.write_text(yaml.safe_dump({"state_dir": "state", **config}))
        self._output = Path(folder, "output.log")
        self._seen = set()
        inherited = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        arguments = ["run", "--config", self.config, *shlex.split(flags), "--", *command]
        with self._output.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self.process = subprocess.Popen(
                [*WATCHER, *map(str, arguments)],
                cwd=REPOSITORY,
                env=inherited | {"HF_HUB_OFFLINE": "1"} | (environment or {}),
                **{"start_new_session": True, **streams, **(popen or {})},
            )

    @property
    def output(self):
        return self._output.read_text(errors="replace")

    def descendants(self):
        found = psutil.Process(self.process.pid).children(recursive=True)
        self._seen.update(found)
        return found

    def wait_for_output(self, text):
        wait_for(lambda: text in self.output, PATIENCE)

    def finish(self):
        return self.process.wait(PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.descendants()
            self.process.kill()
            self.process.wait()
        for each in self._seen:
            with suppress(psutil.Error):
                each.kill()
        shutil.rmtree(self.config.parent / "state/unsent", ignore_errors=True)  # ends their sender
        print(self.output)  # pytest shows it when a test fails
