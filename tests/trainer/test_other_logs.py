"""The real Trainer and the real Lightning, seen through nothing but their own loggers."""

from pathlib import Path

import pytest

from tests.support.daemon import Daemon, split_title, titles
from tests.support.run_folders import read
from tests.support.training import PATIENCE, Training, checkpoints
from tests.support.waiting import wait_for

pytestmark = pytest.mark.trainer

LIGHTNING = Path(__file__).parents[1] / "support/train_lightning.py"


@pytest.fixture
def daemon(tmp_path, mail):
    # A shared test machine really does slow down.
    with Daemon(tmp_path, notify={"mail": mail.url}, rules={"throughput_drop": "off"}) as daemon:
        yield daemon


def only_alert_step(daemon, mail):
    wait_for(lambda: mail.messages, PATIENCE)
    daemon.catch_up()
    (title,) = titles(mail)
    what, step = split_title(title)
    assert what.startswith("[critical]")
    assert what.endswith("non_finite")
    return step


def test_trainers_events_show_a_nan_with_no_callback_and_no_save(daemon, mail, tmp_path):
    flags = "--report-to tensorboard --save-strategy no --fault nan --fault-step 53"
    with Training(daemon.runs / "gpt", flags, "--hold-after", "60", "--until", tmp_path / "go"):
        assert only_alert_step(daemon, mail) in (55, 60)
    assert checkpoints(daemon.runs / "gpt") == []
    assert daemon.status("gpt").max_steps == 300


def test_a_healthy_trainer_with_events_is_one_run_that_only_finishes(daemon, mail):
    run = daemon.runs / "gpt"
    with Training(run, "--report-to tensorboard --steps 120 --log-tokens") as training:
        training.finish()
    wait_for(lambda: mail.messages, PATIENCE)
    daemon.catch_up()
    assert [title.partition(" at step ")[0] for title in titles(mail)] == ["gpt: finished"]
    seen = read(run)
    rows = seen.rows + seen.live_rows
    assert [row.step for row in rows if row.loss is not None] == list(range(5, 121, 5))
    assert [row.step for row in rows if row.evals] == [25, 50, 75, 100, 120]
    assert (seen.live_log, len(rows)) == (True, 24 + 5 + 1)


@pytest.mark.parametrize("logger", ["tensorboard", "csv"])
def test_lightning_shows_a_nan_within_two_logging_intervals(daemon, mail, tmp_path, logger):
    flags = f"--logger {logger} --nan-step 130 --hold-after 230 --until"
    with Training(daemon.runs / "net", flags, tmp_path / "go", script=LIGHTNING):
        assert only_alert_step(daemon, mail) == 149


@pytest.mark.parametrize("logger", ["tensorboard", "csv"])
def test_a_healthy_lightning_run_gives_no_warning(daemon, mail, logger):
    with Training(daemon.runs / "net", f"--logger {logger}", script=LIGHTNING) as training:
        training.finish()
    daemon.catch_up()
    seen = read(daemon.runs / "net")
    assert (titles(mail), seen.step, seen.problem) == ([], 479, None)
    assert [each.step for each in seen.checkpoints if not each.kept] == [480]
