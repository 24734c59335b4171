"""The real Alertmanager on loopback, with clustering off and a webhook as its one receiver."""

import json
import shutil
import subprocess
import urllib.request
from pathlib import Path

import pytest

from tests.support.loopback import reserve_port
from tests.support.servers import HttpRecorder
from tests.support.waiting import wait_for


class Alertmanager:
    """A context manager that keeps its files in `folder`. Skips the test if it is not installed."""

    def __init__(self, folder):
        self._program = shutil.which("prometheus-alertmanager") or shutil.which("alertmanager")
        if not self._program:
            pytest.skip("prometheus-alertmanager is not installed")
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._receiver = HttpRecorder()
        self._holder = reserve_port()
        self._address = f"127.0.0.1:{self._holder.getsockname()[1]}"
        self.url = f"http://{self._address}"

    @property
    def notifications(self):
        """Webhook payloads, one alert in each: `status`, `commonLabels`, `commonAnnotations`."""
        return [request.json() for request in self._receiver.requests]

    def active(self):
        with urllib.request.urlopen(f"{self.url}/api/v2/alerts", timeout=60) as response:
            return json.load(response)

    def up(self):
        route = {
            "receiver": "hook",
            "group_by": ["..."],
            "group_wait": "0s",
            "group_interval": "1s",
        }
        receiver = {"name": "hook", "webhook_configs": [{"url": self._receiver.url}]}
        config = self._folder / "alertmanager.yml"
        config.write_text(json.dumps({"route": route, "receivers": [receiver]}))
        with open(self._folder / "alertmanager.log", "ab") as log:
            self._process = subprocess.Popen(
                [
                    self._program,
                    f"--config.file={config}",
                    f"--storage.path={self._folder / 'data'}",
                    f"--web.listen-address={self._address}",
                    f"--web.external-url={self.url}",
                    "--cluster.listen-address=",
                ],
                stdout=log,
                stderr=log,
            )
        wait_for(self._answers)

    def down(self):
        self._process.kill()
        self._process.wait()

    def _answers(self):
        assert self._process.poll() is None, (self._folder / "alertmanager.log").read_text()
        try:
            self.active()
        except OSError:
            return False
        return True

    def __enter__(self):
        try:
            self.up()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.down()
        self._receiver.close()
        self._holder.close()
