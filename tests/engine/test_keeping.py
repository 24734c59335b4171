"""What `keep_last_good` holds, with the daemon's default settings."""

import math
import os
import pickle
import shutil

import pytest

from tests.support.daemon import Stepped, titles
from tests.support.runs import history, save
from watcher.engine.run import Run
from watcher.model.incident import Fault, Severity
from watcher.model.snapshot import Checkpoint, SaveSchedule, Snapshot


@pytest.fixture
def daemon(tmp_path, mail):
    with Stepped(tmp_path, notify=mail.url) as daemon:
        yield daemon


def rotate(daemon, step, **options):
    """Save as Trainer does with `save_total_limit=1`."""
    folder = save(daemon.runs / "gpt", step, **options).parent
    for other in set(folder.parent.glob("checkpoint-*")) - {folder}:
        shutil.rmtree(other)
    daemon.catch_up()
    return folder


def kept(daemon):
    return sorted(int(path.name[11:]) for path in daemon.runs.glob("gpt/_watcher-kept/*"))


def test_a_healthy_run_costs_no_space_and_is_left_clean(daemon, mail):
    for step in (50, 100, 150):
        folder = rotate(daemon, step)
        assert kept(daemon) == [step]
    daemon.stop()
    assert (list(folder.parent.iterdir()), titles(mail)) == ([folder], [])


def test_the_good_one_is_held_while_a_fault_is_open_even_after_watcher_stops(daemon, mail):
    for step in (150, 200, 250):
        rotate(daemon, step, nan_at=175)
    daemon.stop()
    assert kept(daemon) == [150]
    [alert] = mail.messages
    assert "_watcher-kept/checkpoint-150" in alert.text


def test_a_doubt_holds_the_earlier_one_only_until_the_next_save_begins(daemon):
    rows = history(200)
    rows[-1]["grad_norm"] = math.nan
    rotate(daemon, 150)
    rotate(daemon, 200, rows=rows)
    assert kept(daemon) == [150, 200]
    (daemon.runs / "gpt/checkpoint-250").mkdir()
    daemon.catch_up()
    assert kept(daemon) == [200]


def test_the_good_one_is_given_up_sooner_than_fill_the_disk(daemon, mail, tmp_path):
    state = save(tmp_path / "gpt", 150)
    with (state.parent / "large").open("wb") as sparse:
        sparse.truncate(shutil.disk_usage(tmp_path).free)
    (tmp_path / "gpt").rename(daemon.runs / "gpt")
    daemon.catch_up()
    rotate(daemon, 200, nan_at=175)
    assert kept(daemon) == []
    assert sum("gave up its copy" in each.text for each in mail.messages) == 1


@pytest.mark.parametrize("healthy_first", [True, False])
def test_that_it_cannot_write_is_said_only_of_a_fault(daemon, mail, healthy_first):
    run, staged = daemon.runs / "gpt", daemon.folder / "staged"
    save(staged, 150)
    (staged / "_watcher-kept").touch()
    if not healthy_first:
        save(staged, 200, nan_at=175)
    staged.rename(run)
    if healthy_first:
        daemon.catch_up()
        assert titles(mail) == []
        save(run, 200, nan_at=175)
    daemon.catch_up()
    save(run, 250, nan_at=175)
    daemon.catch_up()
    assert len(mail.messages) == (1 if healthy_first else 2)
    assert "cannot keep the checkpoint of step 150" in mail.messages[-1].text


def test_a_disk_that_fits_a_rotating_run_raises_no_alert(daemon, mail, tmp_path):
    size = int(shutil.disk_usage(tmp_path).free * 0.7)
    for step in (50, 100):
        folder = save(tmp_path / "staged", step).parent
        arguments = {"save_strategy": "steps", "save_total_limit": 1}
        (folder / "training_args.bin").write_bytes(pickle.dumps(arguments))
        with (folder / "large").open("wb") as sparse:
            sparse.truncate(size)
        shutil.rmtree(daemon.runs / "gpt/checkpoint-50", ignore_errors=True)
        os.renames(folder, daemon.runs / "gpt" / folder.name)
        daemon.catch_up()
    assert (kept(daemon), titles(mail)) == ([100], [])


@pytest.mark.parametrize(
    ("limit", "is_broken", "named"),
    [(2, False, "original"), (None, True, "original"), (2, True, "copy")],
)
def test_a_kept_copy_is_named_only_where_it_will_outlast_its_original(limit, is_broken, named):
    saves = [Checkpoint("original", 50, 1.0), Checkpoint("copy", 50, 1.0, kept=True)]
    seen = Snapshot(checkpoints=saves, schedule=SaveSchedule("steps", limit))
    run = Run(path="/gpt", name="gpt", seen=seen)
    nan = Fault(rule="non_finite", severity=Severity.CRITICAL, message="", good_step=55)
    run.ledger.report("non_finite", nan if is_broken else None, now=1, step=60)
    assert run.last_good().path == named
