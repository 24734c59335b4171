"""`--restarts` and `--resume` with the real Lightning."""

import csv
import sys

import pytest

from tests.support.daemon import watcher
from tests.support.launching import Launch, start_steps
from tests.support.training import read_log

pytestmark = pytest.mark.trainer

RULES = {"throughput_drop": "off", "memory_ceiling": "off", "disk_space": "off"}


def test_nan_is_healed_from_an_overwritten_last_checkpoint_in_the_same_version(tmp_path, mail):
    out, saves = tmp_path / "out", tmp_path / "saves"
    command = [sys.executable, "-m", "tests.support.train_lightning", "--output-dir", out]
    command += ["--logger", "csv", "--save-last-in", saves]
    command += ["--nan-step", "235", "--bad-step", "399"]  # only a lower rate gets past the first
    flags = "--restarts 2 --lr-scale 0.5"
    with Launch(tmp_path, command, flags, notify=[mail.url], rules=RULES) as job:
        assert job.finish() == 0
    assert "training goes on" not in job.output
    [run] = (out / "lightning_logs").iterdir()
    assert start_steps(run) == [0, 120, 120]
    rates = [row["logs"].get("learning_rate") for row in read_log(run, "log")]
    assert [*filter(None, rates)][-1] == pytest.approx(0.0025)
    with (run / "metrics.csv").open() as table:
        steps = [int(row["step"]) for row in csv.DictReader(table)]
    assert (49 in steps, max(steps)) == (True, 479)
    assert [path.name for path in saves.glob("*.ckpt")] == ["last.ckpt"]
    assert (len(mail.messages), watcher("check", tmp_path).returncode) == (3, 0)
    assert "Dropped: step 400;" in mail.messages[-1].text
