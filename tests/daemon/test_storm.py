import re
import time
from datetime import datetime

from tests.support.daemon import Daemon, Stepped
from tests.support.runs import save
from tests.support.waiting import wait_for
from watcher.delivery.timing import USUAL


def logged_at(entry):
    return datetime.fromisoformat(entry["timestamp"]).timestamp()


def test_what_a_storm_holds_survives_a_kill(tmp_path, slack):
    names = [f"run-{index:02}" for index in range(30)]
    with Daemon(tmp_path, notify={"slack": slack.url}) as daemon:
        for count, name in enumerate(names[:3], 1):
            save(daemon.runs / name, 200, nan_at=175)
            wait_for(lambda count=count: len(slack.messages) == count)
        wait_for(lambda: len(daemon.logged("sent")) == 3)
        slack.down()  # for a machine so slow that the hold runs out before the kill
        for name in names[3:]:
            save(daemon.runs / name, 200, nan_at=175)
        wait_for(lambda: len(daemon.alerts()) == 30)
        time.sleep(2)  # in which a message that is not held would be tried
        daemon.kill()
        before_the_hold = logged_at(daemon.logged("sent")[1])
        for attempt in daemon.logged("delivery failed"):
            assert logged_at(attempt) - before_the_hold >= USUAL.storm_windows[0]
        slack.up()
        daemon.start()
        daemon.catch_up()
    (digest,) = slack.messages[3:]
    assert sorted(set(re.findall(r"run-\d+", digest.text))) == names[3:]
    assert f"All under: {daemon.runs}" in digest.text


def test_the_way_back_is_above_slacks_fold(tmp_path, slack):
    with Stepped(tmp_path, notify={"slack": slack.url}) as daemon:
        for step in (100, 150, 200):
            save(tmp_path / "llama", step, nan_at=175)
        (tmp_path / "llama").rename(daemon.runs / "llama")
        (message,) = daemon.wait_for(lambda: slack.messages)
    shown = "\n".join(message.text.splitlines()[:5])
    assert "watcher run --resume " in shown
    assert message.text.count("checkpoint-150") == 1
    assert message.raw["attachments"][0]["mrkdwn_in"] == []
