"""Data for the terminal and the pages to show, and a server that shows it."""

import http.client
import math
import socket
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import quote

from watcher.model.curve import Chart, Span
from watcher.model.incident import Severity
from watcher.model.message import Fact, Role
from watcher.model.secret import Secret
from watcher.model.snapshot import Checkpoint
from watcher.model.status import Health, IncidentRecord, RunDetail, RunStatus
from watcher.model.text import resume_argument
from watcher.settings import Http

TOKEN = "key"
ODD_NAMES = [
    "<img src=x onerror=alert(1)>",
    "[bold red]markup[/] :smile:",
    "escape\x1b[2J\nnewline",
    "实验 一号",
    "byte\udcff",
    'a"b\\c&d=e#f?g%41+h',
]


def incident(run="/runs/a", **changes):
    fields = {
        "run": run,
        "rule": "non_finite",
        "severity": Severity.CRITICAL,
        "step": 180,
        "end_step": None,
        "metric": "loss",
        "value": math.nan,
        "message": "The loss is NaN, where it had been about 2.1.",
        "last_good_checkpoint": f"{run}/checkpoint-150",
        "advice": "Lower the learning rate.",
    }
    return IncidentRecord(**{**fields, **changes})


def healthy(name, incidents=(), **changes):
    points = [(step, 2 + 30 / step) for step in range(10, 210, 10)]
    spans = [Span(i.rule, i.step, i.end_step, i.severity is Severity.CRITICAL) for i in incidents]
    chart = Chart(metric="loss", kind="loss", points=points, incidents=spans)
    fields = {
        "run": f"/runs/{name}",
        "name": name,
        "state": "running",
        "step": 200,
        "max_steps": 300,
        "loss": points[-1][1],
        "recent_loss": [value for _, value in points],
        "incidents": [each for each in incidents if each.end_step is None],
    }
    good = f"/runs/{name}/checkpoint-150"
    fields["last_good_checkpoint"] = good
    way_back = [
        Fact("Last good checkpoint", "step 150", Role.CHECKPOINT),
        Fact("Resume with", resume_argument(good), Role.RESUME),
    ]
    return RunDetail(
        way_back=way_back if fields["incidents"] else [],
        status=RunStatus(**{**fields, **changes}),
        incidents=list(incidents),
        charts=[chart],
        close_ups=[chart for _ in incidents],
        checkpoints=[Checkpoint(f"/runs/{name}/checkpoint-150", 150, 0.0)],
    )


def broken(name, **changes):
    return healthy(name, [incident(f"/runs/{name}")], loss=math.nan, **changes)


@dataclass
class GivenFleet:
    """A `Fleet` that holds what a test gives it, to show states that are slow to bring about."""

    details: list
    daemon: Health = field(default_factory=lambda: Health(running=True, host="node"))
    muted: list = field(default_factory=list)

    def runs(self):
        return [detail.status for detail in self.details]

    def detail(self, run):
        return next((detail for detail in self.details if detail.status.run == run), None)

    def health(self):
        return self.daemon

    def silences(self, now):
        return self.muted


@contextmanager
def serving(fleet, port=0, state_dir="", token=TOKEN, **settings):
    from watcher.web.server import StatusServer

    server = StatusServer(
        Http(port=port, token=token and Secret(token), **settings), fleet, str(state_dir)
    )
    server.start()
    try:
        yield server.port
    finally:
        server.stop()


def spare_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def fetch(port, path, method="GET", token=TOKEN, **headers):
    headers = ({"Authorization": f"Bearer {token}"} if token else {}) | headers
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request(method, path, headers=headers)
        reply = connection.getresponse()
        reply.body = reply.read()
        return reply
    finally:
        connection.close()


def run_page(path):
    return f"/run?path={quote(path, errors='surrogateescape')}"
