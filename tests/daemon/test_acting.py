"""The opt-in actions, and the disk rule, through the real loop."""

import json
import shutil

import pytest

from tests.support.daemon import Stepped, recorder, titles, watcher
from tests.support.runs import history, save


def test_a_command_runs_once_for_an_incident_and_is_recorded(tmp_path, mail):
    calls = tmp_path / "calls"
    with Stepped(tmp_path, notify=mail.url, command=recorder(calls, "non_finite")) as daemon:
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.wait_for(lambda: daemon.logged("action"))
        daemon.stop()
        save(daemon.runs / "gpt", 250, nan_at=175)
        daemon.start().catch_up()
        with daemon.store() as store:
            assert store.incidents(1)[0].actions == [daemon.logged("action")[0]["outcome"]]
    assert [json.loads(line)["step"] for line in calls.read_text().splitlines()] == [175]
    assert "Queued the command" in mail.messages[0].text


def test_no_command_runs_for_what_has_healed_or_for_a_nan_beside_healthy_training(tmp_path):
    calls = tmp_path / "calls"
    command = recorder(calls, "loss_spike", "non_finite", "finished")
    rows = [*history(400, spike_at=175), {"step": 400, "eval_loss": float("nan")}]
    with Stepped(tmp_path, command=command) as daemon:
        save(daemon.runs / "gpt", 400, rows=rows, max_steps=400)
        daemon.wait_for(lambda: daemon.logged("action"))
        daemon.catch_up()
    assert len(daemon.alerts()) == 3
    assert [json.loads(line)["rule"] for line in calls.read_text().splitlines()] == ["finished"]


@pytest.mark.parametrize("fault", [{"nan_at": 175}, {"max_steps": 200}])
def test_a_command_that_fails_is_reported(tmp_path, mail, fault):
    command = {"run": ["false"], "rules": ["non_finite", "finished"]}
    with Stepped(tmp_path, notify=mail.url, command=command) as daemon:
        save(daemon.runs / "gpt", 200, **fault)
        daemon.wait_for(lambda: len(mail.messages) == 2)
    assert titles(mail)[1] == "[warning] gpt: action failed"


def test_stop_says_so_when_the_run_has_no_callback(tmp_path, mail):
    with Stepped(tmp_path, notify=mail.url, stop=True) as daemon:
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.wait_for(lambda: mail.messages)
    assert "Could not stop the run" in mail.messages[0].text


def test_the_last_good_checkpoint_outlives_rotation_until_a_healthy_finish(tmp_path, mail):
    with Stepped(tmp_path, notify=mail.url, keep_last_good=True) as daemon:
        run = daemon.runs / "gpt"
        save(run, 150, max_steps=300)
        daemon.wait_for(lambda: daemon.logged("action"))
        save(run, 200, max_steps=300, nan_at=175)
        shutil.rmtree(run / "checkpoint-150")
        daemon.catch_up()
        kept = watcher("last-good", run).stdout.strip()
        assert (run / kept / "model.safetensors").read_bytes() == b"weights of step 150"
        assert kept in mail.messages[0].text
        save(run, 300, max_steps=300)
        daemon.wait_for(lambda: not (run / "_watcher-kept").exists())
    assert (run / "checkpoint-300/model.safetensors").exists()


def test_checkpoints_that_will_not_fit_are_one_alert_for_the_filesystem(tmp_path, mail):
    size = int(shutil.disk_usage(tmp_path).free * 0.4)
    with Stepped(tmp_path, notify=mail.url) as daemon:
        for name in "ab":
            file = save(tmp_path / name, 100)
            with (file.parent / "optimizer.pt").open("wb") as sparse:
                sparse.truncate(size)
            file.touch()
            (tmp_path / name).rename(daemon.runs / name)
        daemon.wait_for(lambda: mail.messages)
        daemon.stop()
        daemon.start().catch_up()
        daemon.runs.rename(tmp_path / "away")
        daemon.look()
        (tmp_path / "away").rename(daemon.runs)
        daemon.catch_up()
        assert [title.split()[-1] for title in titles(mail)] == ["disk_space"]
        for name in "ab":
            save(daemon.runs / name, 150)
        daemon.wait_for(lambda: len(mail.messages) == 2)
    assert titles(mail)[1].startswith("[resolved]")
