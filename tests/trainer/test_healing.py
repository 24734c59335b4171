"""What `--restarts` does to scripts of other shapes, with the real Trainer."""

import sys

import pytest

from tests.support.daemon import split_title, titles, watcher
from tests.support.launching import Launch, start_steps
from tests.support.training import read_log

pytestmark = pytest.mark.trainer

RULES = {"throughput_drop": "off", "memory_ceiling": "off", "disk_space": "off"}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def heal(tmp_path, out, mail):
    def to_the_end(shape, flags, **rules):
        command = [sys.executable, "-m", "tests.support.shapes", shape, out]
        with Launch(tmp_path, command, flags, notify=[mail.url], rules=RULES | rules) as job:
            assert job.finish() == 0
        assert "training goes on" not in job.output
        return job.output

    return to_the_end


def test_a_job_that_is_busy_recovering_and_ends_on_purpose_is_left_alone(heal, out, mail):
    heal("odd_but_healthy", "--restarts 2 --lr-scale 0.1", stall={"after": "8s"})
    assert start_steps(out) == [0]
    spike, divergence, finish = mail.messages
    assert "Watcher restarts it if" in spike.text
    assert "the loss is falling again" in divergence.text
    assert "Stop the job" not in divergence.text
    assert "finished early" in finish.title


def test_a_rise_that_is_in_the_data_gets_its_rate_back(heal, out, mail):
    heal("turns_to_noise", "--restarts 1 --lr-scale 0.1")
    assert start_steps(out) == [0, 100, 100]
    rates = [line["logs"].get("learning_rate") for line in read_log(out, "log")]
    assert [each for each in rates if each][-1] == pytest.approx(1e-2)
    assert "--lr-scale" not in mail.messages[-1].text


def test_bad_batches_in_a_second_stage_are_got_past(heal, out, mail):
    output = heal("two_stages_with_bad_batches", "--restarts 3 --lr-scale 0.1")
    assert start_steps(out / "first") == [0]
    weights = [line for line in output.splitlines() if line.startswith("weights ")]
    assert weights == weights[:1] * 4
    assert start_steps(out / "second") == [0, 20, 40, 40]
    assert len(mail.messages) == 5
    morning = mail.messages[-1]
    assert morning.title == "second: finished"
    assert "Dropped: steps 27, 45" in morning.text
    assert "Restart 3: out of GPU memory at step 45; resumed from step 40" in morning.text
    assert "Learning rate" not in morning.text
    assert watcher("check", out).returncode == 0


def test_a_sweep_stops_its_dead_trial_and_sends_one_summary(heal, out, mail):
    heal("sweep", "--restarts 2 --lr-scale 0.1")
    assert [start_steps(out / name) for name in "abc"] == [[0]] * 3
    assert [split_title(title)[0] for title in titles(mail)] == [
        "a: finished",
        "[critical] b: non_finite",
        "out: sweep finished",
    ]
    assert "2 of 3 trials ended with no incident open. The best is c." in mail.messages[-1].text
