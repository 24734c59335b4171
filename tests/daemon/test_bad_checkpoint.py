import math
import os

from tests.support.daemon import Stepped, titles, watcher
from tests.support.weights import save_with, weights

NAN = {"model.safetensors": weights(math.nan)}
CUT = {"model.safetensors": weights(1)[:-9]}


def saved(daemon, step, files=None, **options):
    folder = save_with(daemon.runs / "gpt", step, files, max_steps=300, **options)
    daemon.wait_for_step("gpt", step)
    return folder


def test_nan_after_the_last_logged_row_is_critical_and_the_finish_is_not_green(tmp_path, mail):
    with Stepped(tmp_path, notify=mail.url, keep_last_good=True) as daemon:
        good = saved(daemon, 200)
        kept = good.parent / "_watcher-kept/checkpoint-200"
        daemon.wait_for(kept.exists)
        saved(daemon, 300, NAN)
        daemon.catch_up()
    assert titles(mail) == [
        "[critical] gpt: bad_checkpoint, NaN in the weights at step 300",
        "gpt: finished with an open incident",
    ]
    assert all("checkpoint-200" in message.text for message in mail.messages)
    assert [path.name for path in kept.parent.iterdir()] == ["checkpoint-200"]


def test_nan_in_the_weights_and_then_in_the_log_is_one_message(tmp_path, mail):
    with Stepped(tmp_path, notify=mail.url) as daemon:
        saved(daemon, 100)
        saved(daemon, 150, NAN)
        saved(daemon, 200, NAN, nan_at=155)
        daemon.catch_up()
    assert len(titles(mail)) == 1


def test_weights_that_are_still_arriving_get_time_but_are_not_chosen(tmp_path, mail):
    with Stepped(tmp_path, notify=mail.url, rules={"bad_checkpoint": {"after": "1h"}}) as daemon:
        saved(daemon, 100)
        folder = saved(daemon, 200, CUT)
        assert watcher("last-good", folder.parent).stdout.endswith("checkpoint-100\n")
        (folder / "model.safetensors").write_bytes(weights(1))
        with daemon.store() as store:
            daemon.wait_for(
                lambda: store.detail(str(folder.parent)).checkpoints[-1].integrity == "verified"
            )
        daemon.catch_up()
    assert titles(mail) == []


def test_a_cut_file_warns_until_the_next_good_save(tmp_path, mail):
    with Stepped(tmp_path, notify=mail.url, rules={"bad_checkpoint": {"after": "1s"}}) as daemon:
        saved(daemon, 100)
        saved(daemon, 150, CUT)
        daemon.wait_for(lambda: mail.messages)
        saved(daemon, 200)
        daemon.catch_up()
    assert titles(mail) == [
        "[warning] gpt: bad_checkpoint at step 150",
        "[resolved] gpt: bad_checkpoint",
    ]


def test_the_final_weights_are_verified_after_the_finish(tmp_path, mail):
    with Stepped(tmp_path, notify=mail.url) as daemon:
        run = saved(daemon, 300).parent
        daemon.wait_for(lambda: mail.messages)
        (run / "model.safetensors").write_bytes(weights(math.nan))
        daemon.wait_for(lambda: len(mail.messages) == 2)
    assert "The final model cannot be used" in mail.messages[1].text


def test_an_old_run_is_not_opened(tmp_path, mail):
    save_with(tmp_path / "runs/old", 300, NAN, max_steps=300, at=1e9)
    with Stepped(tmp_path, notify=mail.url) as daemon:
        daemon.catch_up()
        assert (daemon.status("old").incidents, titles(mail)) == ([], [])


def test_weights_rewritten_after_the_state_file_are_kept_again(tmp_path):
    with Stepped(tmp_path, keep_last_good=True) as daemon:
        folder = saved(daemon, 100)
        kept = folder.parent / "_watcher-kept" / folder.name
        daemon.wait_for(kept.exists)
        daemon.catch_up()
        (folder / "model.safetensors").unlink()  # as LLaMA-Factory does for a value head
        (folder / "model.safetensors").write_bytes(weights(2))
        (folder / "value_head.safetensors").write_bytes(weights(3))
        daemon.wait_for((kept / "value_head.safetensors").exists)
        assert (kept / "model.safetensors").read_bytes() == weights(2)


def test_the_final_weights_of_an_earlier_attempt_do_not_count(tmp_path):
    run = save_with(tmp_path / "runs/gpt", 300, max_steps=300).parent
    (run / "model.safetensors").write_bytes(weights(math.nan))
    assert watcher("check", run).returncode == 1
    os.utime(run / "model.safetensors", (1e9, 1e9))
    assert watcher("check", run).returncode == 0


def test_a_full_disk_at_the_final_save_is_critical(tmp_path, mail):
    with Stepped(tmp_path, notify=mail.url) as daemon:
        run = saved(daemon, 300).parent
        daemon.wait_for(lambda: mail.messages)
        (run / "train.log").write_text(
            "{'loss': 1.2, 'epoch': 1.0}\nTraceback (most recent call last):\n"
            '  File "train.py", line 9, in <module>\n    trainer.save_model()\n'
            "OSError: [Errno 28] No space left on device\n"
        )
        daemon.wait_for(lambda: len(mail.messages) == 2)
    assert titles(mail)[1] == "[critical] gpt: stall, disk full at step 300"
    assert "No space left" in mail.messages[1].text
