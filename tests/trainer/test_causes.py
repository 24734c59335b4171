"""Why the real Trainer stopped, as the real daemon tells it. The runs train side by side."""

import json
import re
import signal
from contextlib import ExitStack

import pytest

from tests.support.daemon import Daemon, watcher
from tests.support.training import PATIENCE, Training, read_log
from tests.support.waiting import wait_for

pytestmark = pytest.mark.trainer

FLAGS = "--callback --save-steps 10 --eval-steps 9999 --steps 9000 --fault-step 16"
HOLD = "--hold-after 15 --until /no/such/file"
# Name: more flags, the signal to send, the title, and the cause.
SCENES = {
    "memory": ("--fault gpu-memory", None, "[critical] {}: stall, out of GPU memory", "gpu_memory"),
    "ranks": ("--fault key-error", None, "[critical] {}: stall, uncaught KeyError", "exception"),
    "ctrl-c": (HOLD, signal.SIGINT, "[info] {}: stall, stopped with Ctrl-C", "cancelled"),
    "sigterm": (HOLD, signal.SIGTERM, "[warning] {}: stall, cancelled", "cancelled"),
    "sigkill": (HOLD, signal.SIGKILL, "[critical] {}: stall, process died (crashed or", "crash"),
    "dataset": ("--fault dataset-hang", None, "[critical] {}: stall, hung", "hung"),
    "gil": ("--fault gil-hang", None, "[critical] {}: stall, hung", "hung"),
}
HANGS = {"dataset": "fetch_from_dead_server", "gil": "hold_the_gil"}


@pytest.fixture(scope="module")
def told(tmp_path_factory):
    """By run: its messages as logged, what `watcher why` says, and its process's exit status."""
    rules = {"throughput_drop": "off"}
    daemon = Daemon(tmp_path_factory.mktemp("causes"), rules=rules)
    with daemon, ExitStack() as stack:
        trainings = {
            name: stack.enter_context(
                Training(daemon.runs / name, f"{FLAGS} {flags}", ranks=2 if name == "ranks" else 1)
            )
            for name, (flags, *_) in SCENES.items()
        }
        for name, (_, number, *_) in SCENES.items():
            run = daemon.runs / name
            wait_for(lambda: any(row["step"] == 15 for row in read_log(run, "log")), 3 * PATIENCE)  # noqa: B023
            if number:
                trainings[name].processes[0].send_signal(number)
        for name, function in HANGS.items():
            stack_file = daemon.runs / name / "_watcher-stacks/0.stuck"
            wait_for(lambda: function in stack_file.read_text(), PATIENCE)  # noqa: B023
        wait_for(lambda: len(daemon.alerts()) >= len(SCENES) - len(HANGS), PATIENCE)
        # Only now: a busy machine can pause a live run too.
        daemon.configure(rules=rules | {"stall": {"after": "5s"}})
        daemon.reload()
        wait_for(lambda: len(daemon.alerts()) >= len(SCENES), PATIENCE)
        daemon.catch_up()
        with daemon.store() as store:
            incidents = store.incidents(100)
        return {
            name: (
                [title for title in daemon.alerts() if f" {name}: " in title],
                [each for each in incidents if each.run.endswith(name)],
                json.loads(watcher("why", daemon.runs / name, "--format", "json").stdout),
                trainings[name].processes[0].wait(PATIENCE) if SCENES[name][1] else None,
            )
            for name in SCENES
        }


@pytest.mark.parametrize("name", SCENES)
def test_one_message_names_the_cause_and_why_agrees(told, name):
    *_, title, cause = SCENES[name]
    titles, incidents, why, _ = told[name]
    assert len(titles) == 1
    assert titles[0].startswith(title.format(name))
    assert [(each.cause, each.evidence) for each in incidents] == [(cause, why["evidence"])]
    assert why["cause"] == cause


@pytest.mark.parametrize("name", HANGS)
def test_a_hang_names_the_function(told, name):
    assert f"stuck in {HANGS[name]} (train.py:" in told[name][1][0].message


def test_a_hang_in_the_dataset_is_called_that(told):
    assert told["dataset"][2]["evidence"].endswith(", loading data")


def test_the_second_ranks_error_is_the_evidence(told):
    assert told["ranks"][2]["evidence"] == "KeyError: 'no_such_column'"
    assert re.search(r"training_step \(train.py:\d+\), rank 1", told["ranks"][1][0].message)


@pytest.mark.parametrize("name", ["ctrl-c", "sigterm"])
def test_a_signal_ends_the_process_as_it_would_without_the_callback(told, name):
    assert told[name][3] == -SCENES[name][1]
