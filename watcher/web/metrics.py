"""Prometheus metrics. No label holds a step, a value or a message, so series stay bounded."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from watcher.model.status import Fleet, Health, IncidentRecord, RunState, RunStatus
from watcher.model.text import printable
from watcher.present.ranking import ranked

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MAX_RUNS = 2000  # with series of their own, worst first; totals count every run

_RUN_GAUGES: dict[str, tuple[str, Callable[[RunStatus], float | None]]] = {
    "step": ("The latest step.", lambda run: run.step),
    "max_steps": ("The step at which the run ends.", lambda run: run.max_steps),
    "loss": ("The latest training loss.", lambda run: run.loss),
    "steps_per_second": ("The recent speed.", lambda run: run.steps_per_second),
    "remaining_seconds": ("The time left at that speed.", lambda run: run.seconds_left),
    "last_alive_timestamp_seconds": ("The last sign of life.", lambda run: run.alive_at),
    "blind_rules": ("How many rules cannot judge the run.", lambda run: len(run.blind)),
}


def expose(fleet: Fleet) -> bytes:
    return generate_latest(_FleetCollector(fleet))


class _FleetCollector(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        health, runs = self._fleet.health(), ranked(self._fleet.runs(), time.time())
        yield from _daemon(health)
        yield from _totals(health, runs)
        yield from _each_run(runs[:MAX_RUNS])


def _daemon(health: Health) -> Iterator[Metric]:
    yield _gauge("healthy", "1 while scans and delivery work.", (), {(): health.ok})
    yield _gauge(
        "last_sweep_timestamp_seconds",
        "When the root that is furthest behind was last scanned.",
        (),
        {(): health.swept_at},
    )
    yield _gauge(
        "destination_failing",
        "1 while delivery to the destination fails.",
        ("destination",),
        {(each.name,): each.failing_since is not None for each in health.destinations},
    )
    yield _gauge(
        "destination_waiting_messages",
        "Messages not yet delivered.",
        ("destination",),
        {(each.name,): each.waiting for each in health.destinations},
    )


def _totals(health: Health, runs: Sequence[RunStatus]) -> Iterator[Metric]:
    states = Counter(run.state for run in runs)
    yield _gauge(
        "runs", "Runs in each state.", ("state",), {(s,): states[s] for s in get_args(RunState)}
    )
    incidents = _real([*health.incidents, *(each for run in runs for each in run.incidents)])
    yield _gauge(
        "open_incidents",
        "Open incidents of runs, roots, filesystems and the host.",
        ("rule", "severity"),
        Counter((each.rule, each.severity.value) for each in incidents),
    )


def _each_run(runs: Sequence[RunStatus]) -> Iterator[Metric]:
    named = {printable(run.run): run for run in runs}.items()
    yield _gauge(
        "run_state",
        "1 for the state that the run is in.",
        ("run", "state"),
        {(path, run.state): 1 for path, run in named},
    )
    yield _gauge(
        "run_open_incidents",
        "Open incidents of the run.",
        ("run", "rule", "severity"),
        Counter(
            (path, i.rule, i.severity.value) for path, run in named for i in _real(run.incidents)
        ),
    )
    for name, (about, read) in _RUN_GAUGES.items():
        yield _gauge(f"run_{name}", about, ("run",), {(path,): read(run) for path, run in named})


def _real(incidents: Sequence[IncidentRecord]) -> list[IncidentRecord]:
    return [each for each in incidents if not each.dismissed]


def _gauge(
    name: str, about: str, labels: Sequence[str], samples: Mapping[tuple[str, ...], float | None]
) -> Metric:
    """Make a gauge with a sample for each value that is known."""
    family = GaugeMetricFamily(f"watcher_{name}", about, labels=labels)
    for values, value in samples.items():
        if value is not None:
            family.add_metric([v if v.isprintable() else printable(v) for v in values], value)
    return family
