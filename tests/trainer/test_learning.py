"""Runs that do not learn, and healthy ones, from the real Trainer and TRL to a mail server."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import Daemon, split_title
from tests.support.training import PATIENCE
from tests.support.waiting import wait_for

pytestmark = pytest.mark.trainer

SCRIPT = Path(__file__).parents[1] / "support/train_trl.py"
STEPS = 160
HEALTHY = ("grpo", "sft", "dpo")
ALERTS = {
    "zero_rate": "not_learning, the learning rate is 0",
    "frozen": "not_learning, there is no gradient",
    "grpo_collapse": "rl_collapse, the reward has fallen",
}


def test_each_fault_is_one_message_in_the_first_half_and_health_is_only_finished(tmp_path, mail):
    # A shared test machine really does slow down.
    rules = {"throughput_drop": "off", "stall": "off"}
    with Daemon(tmp_path, notify={"mail": mail.url}, rules=rules) as daemon:
        command = [sys.executable, SCRIPT, daemon.runs, *HEALTHY, *ALERTS]
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        subprocess.run(command, env=environment, check=True, timeout=2 * PATIENCE)
        wait_for(lambda: len(daemon.alerts()) >= len(HEALTHY) + 2 * len(ALERTS))
        wait_for(lambda: any("rl_collapse" in each.title for each in mail.messages))

    def messages(run):
        return [each for each in mail.messages if f" {run}: " in f" {each.title}"]

    def titles(run):
        """As logged: in the mail, so many finishes may become a summary."""
        return [title for title in daemon.alerts() if f" {run}: " in f" {title}"]

    for run in HEALTHY:
        assert titles(run) == [f"{run}: finished"]
    for run, expected in ALERTS.items():
        alert, finish = titles(run)
        title, step = split_title(alert)
        assert title.endswith(f"{run}: {expected}")
        assert step <= STEPS / 2
        assert "finished with an open incident" in finish
        assert messages(run)[0].title == alert

    assert str(daemon.runs / "grpo_collapse/checkpoint-40") in messages("grpo_collapse")[0].text
    [finish] = messages("grpo")
    assert "Reward" in finish.text
    assert "Final loss" not in finish.text
