"""From the real Trainer, through the real daemon, to a mail server and to Slack's plugin."""

import json
import math
import signal

import pytest

from tests.support.daemon import Daemon, split_title, titles, watcher
from tests.support.training import PATIENCE, Training, checkpoints, launch_of, read_log
from tests.support.waiting import wait_for
from watcher.model.snapshot import KEPT_FOLDER, STATE_FILE, STOP_REQUEST

pytestmark = pytest.mark.trainer

NO_SAVE = "--callback --save-steps 9999 --eval-steps 9999 --steps 9000"
# A shared test machine really does slow down, and some tests hold the run on purpose.
RULES = {"throughput_drop": "off"}
IMPATIENT = RULES | {"stall": {"after": "5s"}}


class Scene:
    """A daemon with both destinations, and a run named `gpt` under it."""

    def __init__(self, folder, mail, slack):
        self.mail, self.slack = mail, slack
        self._config = {"notify": {"mail": mail.url, "slack": slack.url}, "rules": RULES}
        self.daemon = Daemon(folder, **self._config)
        self.run = self.daemon.runs / "gpt"

    def configure(self, **config):
        self.daemon.configure(**self._config | config)
        assert self.daemon.reload()["level"] == "info"

    def wait_for_title(self, words):
        wait_for(lambda: any(words in title for title in titles(self.mail)), PATIENCE)

    def expect(self, *expected):
        """Exactly these titles, less their steps, at each destination once all has been sent."""
        wait_for(lambda: len(self.mail.messages) >= len(expected), PATIENCE)
        self.daemon.catch_up()
        assert titles(self.mail) == titles(self.slack)
        assert [split_title(title)[0] for title in titles(self.mail)] == list(expected)

    def alert_step(self):
        return split_title(titles(self.mail)[0])[1]

    def texts(self, index):
        return [server.messages[index].text for server in (self.mail, self.slack)]


@pytest.fixture
def scene(tmp_path, mail, slack):
    scene = Scene(tmp_path, mail, slack)
    with scene.daemon:
        yield scene


def test_a_healthy_run_gives_only_finished(scene):
    with Training(scene.run, "") as training:
        training.finish()
    scene.expect("gpt: finished")


def test_a_nan_gives_one_alert_and_a_restart_repeats_nothing(scene, tmp_path):
    alert = "[critical] gpt: non_finite"
    with Training(scene.run, "--fault nan --hold-after 200 --until", tmp_path / "go") as training:
        scene.expect(alert)
        (tmp_path / "go").touch()
        training.finish()
    assert scene.alert_step() in (175, 180)
    assert all(str(scene.run / "checkpoint-150") in text for text in scene.texts(0))
    scene.expect(alert, "gpt: finished with an open incident")
    scene.daemon.stop()
    scene.daemon.start()
    scene.expect(alert, "gpt: finished with an open incident")


def test_a_hang_gives_one_stall(scene):
    scene.configure(rules=IMPATIENT)
    with Training(scene.run, "--fault hang --fault-step 53"):
        scene.expect("[critical] gpt: stall, hung")
    assert scene.alert_step() == 50


def test_the_callback_shows_a_nan_within_two_logging_intervals(scene, tmp_path):
    flags = f"{NO_SAVE} --fault nan --fault-step 173 --hold-after 180 --until"
    with Training(scene.run, flags, tmp_path / "never"):
        scene.expect("[critical] gpt: non_finite")
    assert scene.alert_step() in (175, 180)
    assert checkpoints(scene.run) == []


def test_the_callback_shows_a_crash_as_a_death(scene):
    with Training(scene.run, f"{NO_SAVE} --fault crash --fault-step 26") as training:
        training.finish(-signal.SIGKILL)
    scene.expect("[critical] gpt: stall, process died (crashed or killed)")


def test_the_callback_shows_a_hang_as_a_stall_of_a_living_process(scene):
    with Training(scene.run, f"{NO_SAVE} --fault hang --fault-step 26"):
        launch_of(scene.run)
        scene.daemon.wait_for_step("gpt", 25)
        scene.configure(rules=IMPATIENT)  # only now: a busy machine can pause a live run too
        scene.expect("[critical] gpt: stall, hung")
    assert all("hung" in text for text in scene.texts(0))


def test_the_callback_shows_an_early_stop_between_saves_as_finished(scene):
    scene.configure(rules=RULES | {"eval_regression": "off"})  # it is what stops the run
    flags = "--fault overfit --fault-step 140 --patience 2 --save-steps 100 --eval-steps 20"
    with Training(scene.run, flags, "--callback") as training:
        training.finish()
    assert checkpoints(scene.run) == ["checkpoint-100"]
    scene.expect("gpt: finished early")


@pytest.mark.parametrize("callback", ["", "--callback"])
def test_a_kept_checkpoint_outlives_rotation_and_resumes_to_a_healthy_finish(scene, callback):
    scene.configure(keep_last_good=True)
    kept = scene.run / KEPT_FOLDER / "checkpoint-150"
    common = f"--save-total-limit 1 {callback}"
    with Training(scene.run, f"{common} --fault nan --hold-after 160 --until", kept) as training:
        training.finish()
    scene.wait_for_title("finished with an open incident")
    assert checkpoints(scene.run) == ["checkpoint-300"]
    assert all(str(kept) in text for text in scene.texts(0))
    last_good = watcher("last-good", scene.run).stdout
    assert last_good == f"{kept}\n"

    with Training(scene.run, common, "--resume", last_good.strip()) as training:
        training.finish()
    scene.expect(
        "[critical] gpt: non_finite",
        "gpt: finished with an open incident",
        "[resolved] gpt: non_finite",
        "gpt: finished",
    )
    history = json.loads((scene.run / "checkpoint-300" / STATE_FILE).read_text())["log_history"]
    losses = [row["loss"] for row in history if "loss" in row]
    assert len(losses) == 60
    assert all(math.isfinite(loss) and loss > 1 for loss in losses)
    wait_for(lambda: not (scene.run / KEPT_FOLDER).exists())


def test_stop_ends_both_ranks_of_a_dead_run_and_spares_its_checkpoint(scene):
    scene.configure(stop=True)
    flags = "--callback --save-total-limit 1 --fault nan --fault-step 83 --hold-after 96 --until"
    with Training(scene.run, flags, scene.run / STOP_REQUEST, ranks=2) as training:
        printed = training.finish()
    step = read_log(scene.run, "end")[0]["step"]
    assert 85 <= step <= 100
    assert all(f"rank {rank} of 2 ended at step {step}" in printed for rank in (0, 1))
    assert checkpoints(scene.run) == ["checkpoint-50"]
    scene.expect("[critical] gpt: non_finite", "gpt: finished early with an open incident")
    assert all("Asked the run to stop" in text for text in scene.texts(0))
