"""A plain Trainer under a real Slurm. The jobs run side by side, from one working folder."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.support import slurm
from tests.support.daemon import Daemon, watcher
from tests.support.preludes import login_node
from tests.support.training import PATIENCE
from tests.support.waiting import wait_for

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.skipif(not slurm.is_available(), reason="needs Slurm's programs, and root"),
]

TRAIN = Path(__file__).parents[1] / "support/train.py"
HOLD = "--hold-after 25 --until"
# Name: more flags, the title, and the cause.
ENDINGS = {
    "fails": ("--fault key-error", "[critical] fails: stall, uncaught KeyError", "exception"),
    "hidden": (
        "--fault key-error >/dev/null 2>&1; echo done",
        "[critical] hidden: stall, job ended before the run did",
        "none",
    ),
    "cancelled": (f"{HOLD} never", "[warning] cancelled: stall, cancelled", "cancelled"),
    "timeout": (f"{HOLD} never", "[warning] timeout: stall, hit its time limit", "time_limit"),
}
REQUEUED = {"requeued": f"{HOLD} go", "callback": f"--callback {HOLD} go"}


def script(run, flags):
    return (
        f"{sys.executable} {TRAIN} --output-dir {run} --steps 40 --save-steps 10 --eval-steps 99"
        f' --fault-step 26 $(test -n "$SLURM_RESTART_COUNT" && echo --resume) {flags}'
    )


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    with slurm.Cluster(folder / "cluster") as cluster:
        environment = cluster.environment | {"SQUEUE_STATES": "PENDING"}
        rules = {"throughput_drop": "off"}
        with Daemon(folder, environment=environment, prelude=login_node, rules=rules) as daemon:
            return play(cluster, daemon, os.environ | environment)


def play(cluster, daemon, environment):
    def why(name):
        done = watcher("why", daemon.runs / name, "--format", "json", env=environment)
        return json.loads(done.stdout)

    def has_saved(name):
        return (daemon.runs / name / "checkpoint-20/trainer_state.json").exists()

    flags = {name: each[0] for name, each in ENDINGS.items()} | REQUEUED
    jobs = {
        name: cluster.submit(script(f"runs/{name}", each), daemon.folder, "--open-mode=append")
        for name, each in flags.items()
    }
    # Importing torch can take longer than any short limit, so the limit is set afterwards.
    wait_for(lambda: all(map(has_saved, jobs)), 3 * PATIENCE)
    cluster.run("scontrol", "update", f"JobId={jobs['timeout']}", "TimeLimit=1")
    cluster.run("scancel", jobs["cancelled"])
    requeued = [jobs[name] for name in REQUEUED]
    cluster.run("scontrol", "requeue", ",".join(requeued))
    wait_for(lambda: all(cluster.state(job) == "PENDING" for job in requeued))
    for job in requeued:
        cluster.run("scontrol", "update", f"JobId={job}", "StartTime=now+3600")
    wait_for(lambda: len(daemon.alerts()) >= len(ENDINGS), PATIENCE)
    wait_for(lambda: all(daemon.status(name).state == "waiting" for name in REQUEUED), PATIENCE)
    found = {"why": {name: why(name) for name in jobs}}

    daemon.stop()  # the wait outlasts both a restart and the stall rule's patience
    daemon.configure(rules={"throughput_drop": "off", "stall": {"after": "1s"}})
    daemon.start()
    daemon.catch_up()
    found["while waiting"] = daemon.alerts()
    daemon.configure(rules={"throughput_drop": "off"})
    daemon.reload()

    (daemon.folder / "go").touch()
    for job in requeued:
        cluster.run("scontrol", "update", f"JobId={job}", "StartTime=now")
    wait_for(
        lambda: sum("finished" in title for title in daemon.alerts()) == len(requeued), 2 * PATIENCE
    )
    daemon.catch_up()
    return found | {"titles": daemon.alerts()}


@pytest.mark.parametrize("name", ENDINGS)
def test_each_ending_gives_one_message_with_its_cause(seen, name):
    _, title, cause = ENDINGS[name]
    assert [each for each in seen["titles"] if f" {name}: " in each] == [f"{title} at step 20"]
    assert seen["why"][name]["cause"] == cause


@pytest.mark.parametrize("name", REQUEUED)
def test_a_requeued_job_waits_in_silence_and_then_finishes(seen, name):
    assert "waiting" in seen["why"][name]["message"]
    assert not any(name in title for title in seen["while waiting"])
    assert [title for title in seen["titles"] if name in title] == [f"{name}: finished"]
