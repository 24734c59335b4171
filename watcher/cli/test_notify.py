"""`watcher test-notify`: one message to each destination, with each result."""

import argparse
import socket
import time
from concurrent.futures import ThreadPoolExecutor

from watcher.cli.stderr import refuse
from watcher.config.load import load_config
from watcher.delivery.failure import DeliveryError
from watcher.delivery.senders import send_once
from watcher.model.curve import Chart
from watcher.model.message import Kind, Message
from watcher.model.text import printable, sparkline
from watcher.settings import Destination


def run(args: argparse.Namespace) -> int:
    destinations = load_config(args.config).destinations
    if not destinations:
        return refuse(
            f"{args.config} has no destination, so nothing was sent. "
            "Add one under `notify` or `alertmanager`."
        )
    failed = False
    with ThreadPoolExecutor(len(destinations)) as pool:
        for destination, error in zip(destinations, pool.map(_send, destinations), strict=True):
            print(f"{printable(destination.name)}: " + (f"failed: {error}" if error else "sent"))
            failed |= error is not None
    return int(failed)


def _send(destination: Destination) -> DeliveryError | None:
    return send_once(destination, _message(destination))


def _message(destination: Destination) -> Message:
    """Return the test message. It has a chart, so that the right to upload is tested too."""
    host = socket.gethostname()
    points = [(step, 0.5 + 20 / (step + 10)) for step in range(0, 200, 5)]
    return Message(
        kind=Kind.NOTICE,
        rule="test",
        severity=destination.min_severity,
        run=host,
        name=host,
        host=host,
        title=f"watcher on {host}: test message",
        summary=f"Nothing is wrong. Alerts for the destination {destination.name} arrive here.",
        sparkline=f"example loss {sparkline([value for _, value in points])}",
        chart=Chart(metric="example loss", kind="loss", points=points),
        created_at=time.time(),
    )
