"""`watcher run` finds what a silent plain loop writes through real libraries."""

import subprocess
import sys

import pytest

from tests.support.launching import PATIENCE, Launch
from tests.support.waiting import wait_for

pytestmark = pytest.mark.trainer

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_SILENT": "true",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}
LOOP = """
import os, select, sys, time
os.chdir(sys.argv[1])
{start}
step = 0
while not select.select([sys.stdin], [], [], 0.02)[0]:
    step += 1
    loss = 2 / step**0.3 if step < 40 else float("nan")
    {log}
"""
MLFLOW = "import mlflow; mlflow.set_tracking_uri({!r}); mlflow.start_run()"
LIBRARIES = {
    "tfevents": (
        "import torch, torch.utils.tensorboard as tb; out = tb.SummaryWriter('far', flush_secs=1)",
        "out.add_scalar('train/loss', loss, step)\n"
        "    if step == 20: torch.save({'w': torch.ones(3)}, 'ckpt_20.pt'); time.sleep(1)",
    ),
    ".wandb": ("import wandb; wandb.init()", "wandb.log({'loss': loss, 'note': 'x' * 500})"),
    "mlruns": (MLFLOW.format("mlruns"), "mlflow.log_metric('loss', loss, step)"),
    "mlflow.db": (MLFLOW.format("sqlite:///mlflow.db"), "mlflow.log_metric('loss', loss, step)"),
}


@pytest.mark.parametrize("source", LIBRARIES)
def test_nan_is_told_while_the_job_runs(tmp_path, slack, source):
    start, log = LIBRARIES[source]
    (tmp_path / "train.py").write_text(LOOP.format(start=start, log=log))
    command = [sys.executable, tmp_path / "train.py", tmp_path]
    options = {"popen": {"stdin": subprocess.PIPE}, "environment": OFFLINE}
    with Launch(tmp_path, command, notify=[slack.url], **options) as job:
        wait_for(lambda: slack.messages or job.process.poll() is not None, PATIENCE)
        job.process.communicate(b"\n")
    (found,) = [line for line in job.output.splitlines() if "watching the loss" in line]
    assert source in found.removeprefix(f"watcher: watching the loss from {tmp_path}")
    (alert,) = [each for each in slack.messages if "finished" not in each.title]
    assert "train.py: non_finite" in alert.title
    assert ("ckpt_20.pt" in alert.text) == (source == "tfevents")
