"""The loss and eval rules on logs of the real Trainer, through `watcher check`."""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared"
RULES = ("non_finite", "loss_spike", "loss_divergence", "eval_regression")
HEALTHY = """none fp16-overflow masked-batch multi-eval finished-save-state slow
    starcoder.json whisper.json hub-viewer-page.txt gaudi-titled.txt"""

pytestmark = pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared")


@pytest.fixture(scope="module")
def found():
    """Incidents by the name of the run."""
    paths = [SHARED / "recorded", *(SHARED / "samples").iterdir()]
    command = [sys.executable, "-m", "watcher", "check", *paths, "--format", "json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1, done.stderr
    by_run = defaultdict(list)
    for incident in map(json.loads, done.stdout.splitlines()):
        if incident["rule"] in RULES:
            by_run[Path(incident["run"]).name].append(incident)
    return by_run


def summary(incident):
    last_good = Path(incident["last_good_checkpoint"]).name
    return incident["rule"], incident["severity"], last_good


@pytest.mark.parametrize("run", HEALTHY.split())
def test_healthy(found, run):
    assert found[run] == []


@pytest.mark.parametrize("run", ["nan", "nan-unfiltered"])
def test_nan(found, run):
    (incident,) = found[run]
    assert summary(incident) == ("non_finite", "critical", "checkpoint-150")
    assert incident["step"] <= 180


def test_spike(found):
    (incident,) = found["spike"]
    assert summary(incident) == ("loss_spike", "warning", "checkpoint-150")
    assert incident["step"] == 175
    assert incident["end_step"] <= 250


def test_diverge(found):
    (incident,) = [each for each in found["diverge"] if each["metric"] == "loss"]
    assert summary(incident) == ("loss_divergence", "critical", "checkpoint-150")
    assert incident["step"] <= 205


def test_overfit(found):
    (incident,) = found["overfit"]
    assert summary(incident) == ("eval_regression", "warning", "checkpoint-150")
    assert incident["step"] <= 250


def test_small_spikes_on_a_smooth_curve(found):
    spikes = [(each["rule"], each["step"]) for each in found["swift.json"]]
    assert spikes == [("loss_spike", 7500), ("loss_spike", 12500)]
