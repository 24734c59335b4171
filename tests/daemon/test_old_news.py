"""What is not news sends nothing and triggers nothing; what is news again does."""

import json
import shutil
import time

from tests.support import run_folders as folders
from tests.support.daemon import Stepped, recorder
from tests.support.runs import history, save
from watcher.model.snapshot import CALLBACK_LOG, STOP_REQUEST

NAN = "[critical] gpt: non_finite at step 175"
ENDED = "gpt: finished with an open incident"


def test_a_half_written_or_touched_file_does_not_wake_an_old_broken_run(tmp_path):
    daemon = Stepped(tmp_path, command=recorder(tmp_path / "calls", "non_finite"))
    run, long_ago = daemon.runs / "gpt", time.time() - 60 * 86400
    old = save(run, 250, nan_at=175, at=long_ago)
    with daemon:
        daemon.catch_up()
        old.touch()
        daemon.catch_up()
        (run / "checkpoint-200").mkdir()
        (run / "checkpoint-200/trainer_state.json").touch()
        daemon.catch_up()
        save(run, 200)
        daemon.wait_for_step("gpt", 200)
        daemon.catch_up()
    assert daemon.alerts() == []
    assert not (tmp_path / "calls").exists()


def test_a_reload_neither_tells_nor_acts_on_a_run_that_is_over(tmp_path, mail):
    with Stepped(tmp_path) as daemon:
        save(daemon.runs / "gpt", 300, max_steps=300, nan_at=175)
        daemon.catch_up()
        daemon.configure(
            notify=mail.url,
            command=recorder(tmp_path / "calls", "non_finite"),
            custom_rules={"name": "low", "when": "loss < 5"},
        )
        daemon.reload()
        daemon.catch_up()
    assert (daemon.alerts(), mail.messages) == ([NAN, ENDED], [])
    assert not (tmp_path / "calls").exists()


def test_a_change_of_rules_does_not_heal_a_fault_whose_files_were_deleted(tmp_path):
    with Stepped(tmp_path) as daemon:
        for step in (150, 200):
            file = save(daemon.runs / "gpt", step, nan_at=175)
            daemon.wait_for_step("gpt", step)
        daemon.catch_up()  # or its checkpoint is being linked meanwhile
        shutil.rmtree(file.parent)
        daemon.configure(rules={"memory_ceiling": {"limit": "80GiB"}})
        daemon.reload()
        daemon.catch_up()
    assert daemon.alerts() == [NAN]


def test_turning_a_rule_off_ends_its_incident_and_says_why(tmp_path):
    with Stepped(tmp_path, rules={"stall": {"after": "1s"}}) as daemon:
        save(daemon.runs / "gpt", 100)
        daemon.wait_for(daemon.alerts)
        daemon.configure(rules={"stall": "off"})
        daemon.reload()
        daemon.catch_up()
    assert "turned off" in daemon.logged("[resolved] gpt: stall")[0]["message"]


def test_a_renamed_run_is_the_same_run(tmp_path):
    with Stepped(tmp_path) as daemon:
        save(daemon.runs / "gpt", 300, max_steps=300, nan_at=175)
        daemon.catch_up()
        (daemon.runs / "gpt").rename(daemon.runs / "gpt.bak")
        daemon.wait_for_step("gpt.bak", 300)
        assert daemon.status("gpt") is None
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.catch_up()
    assert daemon.alerts() == [NAN, ENDED, NAN]


def test_killing_a_dead_run_is_not_a_second_alert(tmp_path):
    with Stepped(tmp_path, rules={"stall": {"after": "1s"}}) as daemon:
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.wait_for(lambda: (status := daemon.status("gpt")) and status.state == "stalled")
        daemon.catch_up()
    assert daemon.alerts() == [NAN]


def test_the_same_nan_after_a_rollback_is_told_again(tmp_path):
    with Stepped(tmp_path) as daemon:
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.catch_up()
        rows = history(200, nan_at=175)
        rows[31]["loss"] *= 1.003
        save(daemon.runs / "gpt", 200, rows=rows)
        daemon.catch_up()
    assert daemon.alerts() == [NAN, NAN]


def test_a_rerun_with_the_same_seed_is_told_again(tmp_path):
    with Stepped(tmp_path) as daemon:
        for told in (2, 4):
            save(daemon.runs / "gpt", 300, max_steps=300, nan_at=175)
            daemon.wait_for(lambda told=told: len(daemon.alerts()) >= told)
            shutil.rmtree(daemon.runs / "gpt")
            daemon.wait_for(lambda: daemon.status("gpt") is None)
    assert daemon.alerts() == [NAN, ENDED] * 2


def test_a_run_relaunched_from_dead_weights_is_asked_to_stop_again(tmp_path):
    def launch(name, step, rows):
        now = time.time() - folders.T0
        lines = [folders.event("start", step, now, name)]
        lines += [folders.logged(row, now, name) for row in rows]
        with (run / CALLBACK_LOG).open("a") as log:
            log.writelines(json.dumps(line) + "\n" for line in lines)
        request = run / STOP_REQUEST
        daemon.wait_for(lambda: request.exists() and f'"{name}"' in request.read_text())

    with Stepped(tmp_path, stop=True) as daemon:
        run, rows = daemon.runs / "gpt", history(220, nan_at=175)
        run.mkdir()
        launch("first", 0, rows[:40])
        save(run, 200, nan_at=175)
        launch("second", 200, rows[40:])
    assert daemon.alerts() == [NAN, NAN]
