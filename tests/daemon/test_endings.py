"""Ends that no state file shows."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

from tests.support.daemon import Stepped, titles
from tests.support.runs import save
from tests.support.weights import save_with, weights
from watcher.judging import judge_folder

BEST_ONLY = Path(__file__).with_name("best_only_state.json")
IMPATIENT = {"stall": {"after": "1s"}}


def with_header(file, **header):
    file.write_text(json.dumps(json.loads(file.read_text()) | header, indent=2))


def best_only(run):
    (run / "checkpoint-120").mkdir(parents=True)
    shutil.copyfile(BEST_ONLY, run / "checkpoint-120/trainer_state.json")


def test_a_best_only_run_goes_quiet_once_and_pages_nobody(tmp_path, mail, slack):
    notify = {"team": mail.url, "oncall": {"url": slack.url, "min_severity": "critical"}}
    with Stepped(tmp_path, notify=notify, rules=IMPATIENT, remind_after="1s") as daemon:
        best_only(daemon.runs / "gpt")
        daemon.wait_for(lambda: mail.messages)
        daemon.catch_up()
    (title,) = titles(mail)
    assert "went quiet" in title and not slack.messages


def test_a_best_only_run_with_final_weights_has_finished(tmp_path, mail):
    with Stepped(tmp_path, notify=mail.url) as daemon:
        best_only(daemon.runs / "gpt")
        daemon.wait_for_step("gpt", 120)
        (tmp_path / "weights").write_bytes(weights(1))
        os.utime(tmp_path / "weights", (time.time() + 60,) * 2)
        (tmp_path / "weights").rename(daemon.runs / "gpt/model.safetensors")
        daemon.wait_for(lambda: mail.messages)
    assert titles(mail) == ["gpt: finished"]
    assert "anything after step 120" in mail.messages[0].text


def test_merged_weights_at_each_save_mislead_only_once(tmp_path, mail):
    with Stepped(tmp_path, notify=mail.url) as daemon:
        for step in (100, 150, 200, 300):
            run = save_with(daemon.runs / "gpt", step, max_steps=300).parent
            daemon.wait_for_step("gpt", step)
            (run / "model.safetensors").write_bytes(weights(-step))
            daemon.catch_up()
    assert titles(mail) == ["gpt: finished early", "gpt: finished"]


@pytest.mark.parametrize(("next_began", "state"), [(+1, "stopped early"), (-1, "running")])
def test_a_trial_was_pruned_if_the_next_began_after_its_last_save(tmp_path, next_began, state):
    for trial, at in ((3, time.time() - 300), (4, time.time() - 300 + 60 * next_began)):
        file = save(tmp_path / f"runs/run-{trial}", 50)
        with_header(file, is_hyper_param_search=True)
        for path in (file, file.parent):
            os.utime(path, (at, at))
    with Stepped(tmp_path) as daemon:
        assert daemon.wait_for(lambda: daemon.status("run-3")).state == state


def test_weights_saved_on_the_way_out_of_a_crash_are_no_finish(tmp_path, mail):
    with Stepped(tmp_path, notify=mail.url) as daemon:
        run = save_with(daemon.runs / "gpt", 100).parent
        (run / "train.log").write_text("{'loss': 1.2, 'epoch': 0.1}\n")
        daemon.catch_up()
        (run / "model.safetensors").write_bytes(weights(-1))
        with (run / "train.log").open("a") as log:
            log.write(
                'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n'
            )
            log.write("    trainer.train()\ntorch.OutOfMemoryError: CUDA out of memory.\n")
        daemon.wait_for(lambda: mail.messages)
        daemon.catch_up()
    (title,) = titles(mail)
    assert "GPU memory" in title


@pytest.mark.parametrize(
    ("name", "content"),
    [("model.safetensors", weights(100)), ("all_results.json", b'{"eval_loss": 1, "epoch": 1}')],
)
def test_a_late_copy_or_an_evaluation_is_no_end(tmp_path, name, content):
    run = save_with(tmp_path / "runs/gpt", 100, at=time.time() - 300).parent
    (run / name).write_bytes(content)
    assert not judge_folder(str(run)).ended


def test_keeping_leaves_another_trainers_run_alone(tmp_path, mail):
    with Stepped(tmp_path, notify=mail.url, keep_last_good=True) as daemon:
        run = daemon.runs / "lightning_logs/version_0"
        (run / "checkpoints").mkdir(parents=True)
        (run / "checkpoints/epoch=0-step=100.ckpt").write_bytes(b"some weights")
        (run / "hparams.yaml").write_text("{}")
        (run / "metrics.csv").write_text("epoch,step,train_loss\n0,49,2.0\n0,99,1.5\n1,149,1.2\n")
        daemon.wait_for_step("lightning_logs/version_0", 149)
        daemon.catch_up()
    assert titles(mail) == []


def test_a_table_of_scores_that_is_written_once_does_not_go_quiet(tmp_path, mail):
    with Stepped(tmp_path, notify=mail.url, rules=IMPATIENT) as daemon:
        (daemon.runs / "scores").mkdir()
        (daemon.runs / "scores/metrics.csv").write_text("epoch,step,accuracy\n1,10,0.9\n")
        daemon.wait_for_step("scores", 10)
        best_only(daemon.runs / "later")
        daemon.wait_for(lambda: mail.messages)
        daemon.catch_up()
    assert all("later" in title for title in titles(mail))
