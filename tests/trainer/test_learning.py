"""Runs that do not learn, and healthy ones, from the real Trainer and TRL to a mail server."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import Daemon
from tests.support.training import PATIENCE

pytestmark = pytest.mark.trainer

SCRIPT = Path(__file__).parents[1] / "support/train_trl.py"
STEPS = 160
HEALTHY = ("sft", "dpo", "grpo")
ALERTS = {
    "zero_rate": "not_learning, the learning rate is 0",
    "frozen": "not_learning, there is no gradient",
    "grpo_collapse": "rl_collapse, the reward has fallen",
}


def test_each_fault_is_one_message_in_the_first_half_and_health_is_only_finished(tmp_path, mail):
    # A shared test machine really does slow down.
    rules = {"throughput_drop": "off", "stall": "off"}
    with Daemon(tmp_path, notify={"mail": mail.url}, rules=rules) as daemon:
        command = [sys.executable, SCRIPT, daemon.runs, *ALERTS, *HEALTHY]
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        subprocess.run(command, env=environment, check=True, timeout=2 * PATIENCE)
        daemon.wait_for_step(HEALTHY[-1], STEPS)
        daemon.catch_up()

    def messages(run):
        return [each for each in mail.messages if f" {run}: " in f" {each.title}"]

    for run in HEALTHY:
        assert [each.title for each in messages(run)] == [f"{run}: finished"]
    for run, expected in ALERTS.items():
        alert, finish = messages(run)
        title, _, step = alert.title.partition(" at step ")
        assert title.endswith(f"{run}: {expected}")
        assert int(step) <= STEPS / 2
        assert "finished with an open incident" in finish.title
    assert len(mail.messages) == len(HEALTHY) + 2 * len(ALERTS)

    assert str(daemon.runs / "grpo_collapse/checkpoint-40") in messages("grpo_collapse")[0].text
    [finish] = messages("grpo")
    assert "Reward" in finish.text
    assert "Final loss" not in finish.text
