"""A real outbox with senders, and messages to put in it."""

import time

from msgspec import structs

from tests.support.waiting import wait_for
from watcher.delivery.senders import Senders
from watcher.delivery.timing import Timing
from watcher.model.curve import Chart, Span
from watcher.model.incident import Severity
from watcher.model.message import Fact, Kind, Message, Role
from watcher.model.secret import Secret
from watcher.settings import Destination
from watcher.store.records import Changes
from watcher.store.store import Store

CHART = Chart(
    metric="loss",
    kind="loss",
    points=[(step, 1 + 40 / (step + 20) if step < 180 else 0.0) for step in range(5, 205, 5)],
    incidents=[Span("non_finite", 180, None, True)],
    checkpoint_steps=[50, 100, 150, 200],
    last_good_step=150,
)


def alert(name="llama", rule="non_finite", **changes):
    fields = {
        "kind": Kind.OPENED,
        "rule": rule,
        "severity": Severity.CRITICAL,
        "run": f"/runs/{name}",
        "name": name,
        "host": "node-7",
        "title": f"{name}: {rule}",
        "summary": "The loss is NaN; it was about 1.2.",
        "facts": [
            Fact("Run", f"/runs/{name}", Role.RUN),
            Fact(
                "Resume with", f'resume_from_checkpoint="/runs/{name}/checkpoint-150"', Role.RESUME
            ),
        ],
        "advice": "Lower the learning rate.",
        "sparkline": "loss █▅▃▂▁ 2.6 to 1.2",
        "created_at": time.time(),
    }
    return Message(**fields | changes)


def sweep(count, rule="non_finite", name="run-{:04}", **changes):
    return [alert(name.format(index), rule, **changes) for index in range(count)]


class Delivery:
    def __init__(self, state_dir):
        self.store = Store(str(state_dir))
        self.firing = []
        self.timing = Timing()
        self._started = []

    def start(self, outbox=None, **urls):
        """An address that starts with http:// is an Alertmanager."""
        destinations = [
            Destination(name=name, url=Secret(url), alertmanager=url.startswith("http://"))
            for name, url in urls.items()
        ]
        senders = Senders(
            destinations, outbox or self.store, lambda _: list(self.firing), self.timing
        )
        self._started.append(senders)
        senders.start()
        return senders

    def retime(self, **seconds):
        self.timing = structs.replace(self.timing, **seconds)

    def put(self, *messages, to="team"):
        self.store.commit(Changes(messages=[(to, message) for message in messages]))
        for senders in self._started:
            senders.wake()

    def deliver(self, url, *messages):
        """Queue all of them first, and return when the sender is done."""
        self.put(*messages)
        senders = self.start(team=url)
        self.wait_until_empty()
        senders.stop(60)

    def health(self, name="team"):
        return self.store.destinations([name])[0]

    def wait_until_empty(self, name="team"):
        wait_for(lambda: self.health(name).waiting == 0)

    def wait_for_error(self, name="team"):
        return wait_for(lambda: self.health(name).error)

    def close(self):
        for senders in self._started:
            senders.stop(2)
        self.store.close()
