"""From files to messages, through the real loop."""

import json
import re
import shutil
import time

from tests.support.daemon import Daemon, Stepped, titles, watcher
from tests.support.runs import history, save, state_text
from tests.support.servers import MailServer

HOUR, DAY = 3600, 86400


def test_one_fault_is_one_message_everywhere_and_a_restart_repeats_nothing(tmp_path, mail, slack):
    with Stepped(tmp_path, notify={"mail": mail.url, "slack": slack.url}) as daemon:
        for step in (150, 200, 250):
            save(daemon.runs / "gpt", step, nan_at=175)
            daemon.wait_for_step("gpt", step)
        daemon.catch_up()
        daemon.stop()
        daemon.start().catch_up()
    assert titles(mail) == titles(slack) == ["[critical] gpt: non_finite at step 175"]
    good = re.search(r"watcher run --resume (\S+)", slack.messages[0].text)[1]
    assert re.fullmatch(rf"{daemon.runs}/gpt/(_watcher-kept/)?checkpoint-150", good)


def test_a_rollback_resolves_the_incident_and_the_run_can_finish(tmp_path, mail):
    with Stepped(tmp_path, notify=mail.url) as daemon:
        run = daemon.runs / "gpt"
        for step in (150, 200, 250):
            save(run, step, max_steps=300, nan_at=175)
            daemon.wait_for_step("gpt", step)
        for step in (200, 300):
            save(run, step, max_steps=300)
            daemon.wait_for_step("gpt", step)
        daemon.catch_up()
    assert titles(mail) == [
        "[critical] gpt: non_finite at step 175",
        "[resolved] gpt: non_finite",
        "gpt: finished",
    ]
    assert "resumed from an earlier point" in mail.messages[1].text


def test_a_resume_that_is_still_saving_does_not_finish_the_run_again(tmp_path, mail):
    with Stepped(tmp_path, notify=mail.url) as daemon:
        run = daemon.runs / "gpt"
        save(run, 300, max_steps=300)
        daemon.catch_up()
        (run / "checkpoint-200").mkdir()
        (run / "checkpoint-200/model.safetensors").write_text("weights")
        daemon.catch_up()
        (run / "checkpoint-200/trainer_state.json").touch()
        daemon.catch_up()
    assert titles(mail) == ["gpt: finished"]


def test_at_the_first_start_only_a_live_run_that_is_broken_now_pages(tmp_path, mail):
    daemon, now = Stepped(tmp_path, notify=mail.url), time.time()
    save(daemon.runs / "finished", 300, max_steps=300, nan_at=175, at=now - 5)
    save(daemon.runs / "long-dead", 250, nan_at=175, at=now - 2 * DAY)
    save(daemon.runs / "healed", 400, spike_at=175, at=now - 5)
    save(daemon.runs / "broken", 250, nan_at=175, at=now - 5)
    with daemon:
        daemon.catch_up()
        assert titles(mail) == ["[critical] broken: non_finite at step 175"]
        save(daemon.runs / "long-dead", 300, nan_at=175)
        daemon.catch_up()
    assert titles(mail)[1:] == ["[critical] long-dead: non_finite at step 175"]


def test_what_happened_while_the_daemon_was_down_is_reported(tmp_path, mail):
    with Daemon(tmp_path, notify=mail.url) as daemon:
        save(daemon.runs / "known", 150)
        daemon.catch_up()
        daemon.kill()
        save(daemon.runs / "known", 400, spike_at=175)
        save(daemon.runs / "new", 300, max_steps=300, nan_at=175)
        daemon.start().catch_up()
    assert sorted(titles(mail)) == [  # either run may be read first
        "[already resolved] known: loss_spike at step 175",
        "[critical] new: non_finite at step 175",
        "new: finished with an open incident",
    ]


def test_a_stall_fires_from_the_clock_and_never_for_a_finished_or_deleted_run(tmp_path, mail):
    with Stepped(tmp_path, notify=mail.url, rules={"stall": {"after": "1h"}}) as daemon:
        save(daemon.runs / "deleted", 100)
        daemon.wait_for_step("deleted", 100)
        daemon.catch_up()  # or its checkpoint is being linked meanwhile
        shutil.rmtree(daemon.runs / "deleted")
        save(daemon.runs / "done", 300, max_steps=300)
        save(daemon.runs / "hung", 100)
        daemon.advance(2 * HOUR)
        daemon.wait_for(lambda: len(mail.messages) == 2)
        save(daemon.runs / "hung", 300, max_steps=300, at=daemon.clock.time())
        daemon.catch_up()
        assert daemon.status("deleted") is None
    assert titles(mail) == [
        "done: finished",
        "[critical] hung: stall at step 100",
        "[resolved] hung: stall",
        "hung: finished",
    ]


def test_each_destination_hears_what_it_asked_for(tmp_path, mail):
    with MailServer() as pager, MailServer() as other:
        notify = {
            "team": mail.url,
            "oncall": {"url": pager.url, "min_severity": "critical"},
            "other": other.url,
        }
        watch = [
            {"path": "runs", "notify": ["team", "oncall"]},
            {"path": "runs/theirs", "notify": "other", "rules": {"loss_spike": "off"}},
        ]
        with Stepped(tmp_path, notify=notify, watch=watch) as daemon:
            for name in ("ours", "theirs/x"):
                save(daemon.runs / name, 500, max_steps=500, spike_at=175, nan_at=450)
            daemon.wait_for(lambda: len(other.messages) >= 2)
            daemon.catch_up()
    assert [title.split()[-1] for title in titles(mail)] == ["175", "450", "incident"]
    assert titles(pager) == ["[critical] ours: non_finite at step 450"]
    assert titles(other) == [
        "[critical] x: non_finite at step 450",
        "x: finished with an open incident",
    ]


def test_a_reused_folder_is_a_new_run(tmp_path, mail):
    with Stepped(tmp_path, notify=mail.url) as daemon:
        run = daemon.runs / "gpt"
        save(run, 200, nan_at=175)
        daemon.catch_up()
        shutil.rmtree(run)
        save(run, 200, nan_at=175, seed=1)
        daemon.catch_up()
    alert = "[critical] gpt: non_finite at step 175"
    assert titles(mail) == [alert, "[resolved] gpt: non_finite", alert]


def test_a_write_in_progress_is_waited_out_but_a_file_that_stays_bad_is_reported(tmp_path, mail):
    with Stepped(tmp_path, notify=mail.url, rules={"unreadable": {"after": "10m"}}) as daemon:
        for name in ("slow", "bad"):
            save(daemon.runs / name, 100)
            daemon.wait_for_step(name, 100)
        text = state_text(history(150))
        files = [
            daemon.runs / name / "checkpoint-150/trainer_state.json" for name in ("slow", "bad")
        ]
        for file in files:
            file.parent.mkdir()
            file.write_text(text[:999])
        daemon.look()
        files[0].write_text(text)
        daemon.advance(20 * 60)
        daemon.wait_for(lambda: mail.messages)
        assert daemon.status("bad").step == 100
        files[1].write_text(text)
        daemon.catch_up()
    assert titles(mail) == ["[warning] bad: unreadable at step 100", "[resolved] bad: unreadable"]
    assert not any("exc_info" in each for each in daemon.logged())


def test_a_sidecar_row_is_judged_once_though_the_checkpoint_repeats_it(tmp_path, mail):
    rows = history(200, nan_at=175)
    with Stepped(tmp_path, notify=mail.url) as daemon:
        (daemon.runs / "sft").mkdir()
        with (daemon.runs / "sft/trainer_log.jsonl").open("a") as log:
            for row in rows:
                line = {"current_steps": row["step"], "total_steps": 1000, "loss": row["loss"]}
                print(json.dumps(line), file=log, flush=True)
        daemon.wait_for(lambda: mail.messages)
        save(daemon.runs / "sft", 200, rows=rows)
        daemon.catch_up()
    assert len(mail.messages) == 1
    assert "sft: non_finite" in titles(mail)[0]


def test_odd_names_stay_text(tmp_path, mail, slack):
    with Stepped(tmp_path, notify=[mail.url, slack.url]) as daemon:
        save(daemon.runs / "<!channel> 模型 \udcff", 200, nan_at=175)
        daemon.catch_up()
        daemon.stop()
        daemon.start().catch_up()
    assert titles(mail) == ["[critical] <!channel> 模型 \\xff: non_finite at step 175"]
    assert "<!channel>" not in json.dumps(slack.messages[0].raw)


def test_a_silence_mutes_at_once_survives_a_restart_and_can_be_ended(tmp_path, mail):
    with Stepped(tmp_path, notify=mail.url) as daemon:
        config = ("--config", daemon.config)
        assert watcher("silence", "sweep/*", "--for", "2h", *config).returncode == 0
        assert (
            watcher("silence", "other", "--for", "2h", "--rule", "stall", *config).returncode == 0
        )
        for name in ("sweep/a", "other"):
            save(daemon.runs / name, 200, nan_at=175)
        daemon.catch_up()
        daemon.stop()
        daemon.start().catch_up()
        assert titles(mail) == ["[critical] other: non_finite at step 175"]
        assert "sweep/*" in watcher("silence", "--list", *config).stdout
        assert watcher("silence", "--end", "1", *config).returncode == 0
        daemon.wait_for(lambda: len(mail.messages) == 2)
    assert titles(mail)[1] == "[critical] sweep/a: non_finite at step 175"


def test_a_silence_expires_and_a_critical_incident_is_then_told_and_reminded(tmp_path, mail):
    with Stepped(tmp_path, notify=mail.url, remind_after="1h") as daemon:
        watcher("silence", "gpt", "--for", "1h", "--config", daemon.config)
        save(daemon.runs / "gpt", 200, nan_at=175)
        daemon.catch_up()
        assert not mail.messages
        daemon.advance(1.5 * HOUR)
        daemon.advance(1.5 * HOUR)
        daemon.catch_up()
    assert titles(mail)[:2] == [
        "[critical] gpt: non_finite at step 175",
        "[still critical] gpt: non_finite at step 175",
    ]


def test_the_log_says_which_rules_are_blind(tmp_path):
    with Stepped(tmp_path) as daemon:
        save(daemon.runs / "gpt", 100)
        daemon.wait_for(lambda: daemon.logged("watching"))
    assert "eval_strategy" in daemon.logged("watching")[0]["blind"]["eval_regression"]
