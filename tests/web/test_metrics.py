import math
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.views import ODD_NAMES, GivenFleet, broken, fetch, healthy, incident, serving
from watcher.model.status import DestinationHealth, Health
from watcher.web.metrics import MAX_RUNS, expose

FLEET = GivenFleet(
    [
        healthy("a", steps_per_second=2.0, seconds_left=50.0, alive_at=9.0, blind={"stall": "why"}),
        *map(broken, ODD_NAMES),
    ],
    Health(
        running=True,
        swept_at=7.0,
        destinations=[DestinationHealth(name="team", waiting=3, failing_since=1.0)],
        incidents=[incident("/scratch", rule="disk_space")],
    ),
)


def samples(fleet):
    families = text_string_to_metric_families(expose(fleet).decode())
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


def test_runs_incidents_and_the_daemon_have_gauges():
    found = samples(FLEET)
    assert found["watcher_run_step", "/runs/a"] == 200
    assert found["watcher_run_remaining_seconds", "/runs/a"] == 50
    assert found["watcher_run_state", "/runs/a", "running"] == 1
    assert math.isnan(found["watcher_run_loss", "/runs/byte\\xff"])
    assert ("watcher_run_remaining_seconds", "/runs/byte\\xff") not in found
    assert found["watcher_run_open_incidents", "non_finite", "/runs/实验 一号", "critical"] == 1
    assert found["watcher_open_incidents", "non_finite", "critical"] == len(ODD_NAMES)
    assert found["watcher_open_incidents", "disk_space", "critical"] == 1
    assert found["watcher_runs", "died"] == 0
    assert found["watcher_healthy",] == 0
    assert found["watcher_destination_waiting_messages", "team"] == 3


def test_series_are_bounded_and_the_worst_runs_keep_theirs():
    found = samples(GivenFleet([*(healthy(f"a{i}") for i in range(MAX_RUNS)), broken("z")]))
    assert sum(key[0] == "watcher_run_step" for key in found) == MAX_RUNS
    assert ("watcher_run_step", "/runs/z") in found
    assert found["watcher_runs", "running"] == MAX_RUNS + 1


def test_the_manual_lists_exactly_these_metrics():
    manual = (Path(__file__).parents[2] / "docs" / "monitoring.md").read_text()
    listed = re.findall(r"`(watcher_\w+)`", manual)
    assert set(listed) == {key[0] for key in samples(FLEET)}


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on PATH")
@pytest.mark.parametrize("fleet", [FLEET, GivenFleet([])])
def test_promtool_accepts_what_is_served(fleet):
    with serving(fleet) as port:
        served = fetch(port, "/metrics").body
    result = subprocess.run(["promtool", "check", "metrics"], input=served, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
