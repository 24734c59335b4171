"""The real wandb, offline, and the real MLflow, beside the daemon."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import Daemon, titles
from tests.support.training import PATIENCE
from tests.support.waiting import wait_for

pytestmark = pytest.mark.trainer

SCRIPT = Path(__file__).parents[1] / "support/train_tracked.py"


def test_each_tracker_shows_a_nan_while_the_script_still_runs(tmp_path, mail):
    with (
        Daemon(tmp_path, notify={"mail": mail.url}, rules={"throughput_drop": "off"}) as daemon,
        subprocess.Popen([sys.executable, SCRIPT], cwd=daemon.runs) as script,
    ):
        try:
            wait_for(lambda: len(daemon.alerts()) >= 3 or script.poll() is not None, PATIENCE)
            assert script.poll() is None
            alerts = daemon.alerts()
            wait_for(lambda: any("non_finite" in title for title in titles(mail)))
        finally:
            (daemon.runs / "stop").touch()
    assert script.returncode == 0
    for place in ("wandb/", "mlruns/", "mlflow.db/"):
        (title,) = (each for each in alerts if place in each)
        assert "non_finite at step 30" in title
