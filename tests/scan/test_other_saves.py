"""Checkpoints that are not Trainer's: which are found, and which is offered."""

import json
import math
import os
import time

import pytest

from tests.support import events
from tests.support.daemon import Stepped, watcher
from tests.support.run_folders import T0, put
from tests.support.weights import torch_file, weights
from watcher.judging import judge_folder, targets_of
from watcher.settings import Settings

SETTINGS = Settings(watch=(), state_dir="/nonexistent")


def log(folder, steps, nan_at=math.inf, created=0):
    losses = {n: math.nan if n >= nan_at else 1 + 3 / math.sqrt(n + 1) for n in steps}
    rows = (events.scalars(n, {"train_loss": x}, created + n) for n, x in losses.items())
    events.write(folder, b"".join(rows), created + steps[-1], created)


def saved(value=1.0, **numbers):
    """What `torch.save` writes of a dictionary with these numbers and one tensor."""
    pairs = (
        b"X%s%sq\x01M%s" % (len(key).to_bytes(4, "little"), key.encode(), n.to_bytes(2, "little"))
        for key, n in numbers.items()
    )
    return torch_file([value] * 8, before=b"".join(pairs))


def by_lightning(step, value=1.0):
    return saved(value, global_step=step, optimizer_states=0, **{"pytorch-lightning_version": 2})


def offered(folder):
    good = judge_folder(str(folder), SETTINGS).last_good()
    return good and os.path.relpath(good.path, folder)


@pytest.mark.parametrize(
    ("content", "is_offered"),
    [
        (saved(iter_num=150), True),
        (saved(iter_num=250), False),
        (saved(math.nan), False),
        (saved(), True),  # finite weights are from before the NaN
        (b"of an unknown kind", False),
    ],
    ids=range(5),
)
def test_a_lone_file_is_offered_only_if_it_is_from_before_the_fault(tmp_path, content, is_offered):
    put(tmp_path / "ckpt.pt", content, 290)
    put(tmp_path / "tokens.pt", saved(), 290)
    log(tmp_path, range(10, 301, 10), nan_at=200)
    assert offered(tmp_path) == ("ckpt.pt" if is_offered else None)


def test_a_file_that_names_no_step_is_dated_by_the_log_as_it_is_watched(tmp_path):
    with Stepped(tmp_path) as daemon:
        run, now = daemon.runs / "gpt", int(time.time()) - T0 - 400

        def offered_after(steps):
            log(run, steps, nan_at=200, created=now)
            daemon.catch_up()
            return daemon.status("gpt").last_good_checkpoint

        put(run / "last.h5", b"weights", now + 100)
        assert offered_after(range(10, 111, 10)) == str(run / "last.h5")
        assert offered_after(range(120, 251, 10)) == str(run / "last.h5")
        put(run / "last.h5", b"overwritten", now + 255)
        assert offered_after(range(260, 301, 10)) is None


@pytest.mark.parametrize("names", ["checkpoints/checkpoint_{n}", "step_{n}00", "epoch_{n}"])
def test_the_folders_of_accelerate_beside_the_folder_of_its_log(tmp_path, names):
    for n in (1, 2, 3):
        folder = tmp_path / names.format(n=n)
        put(folder / "model.safetensors", weights(1 if n < 3 else math.nan), n * 100)
        put(folder / "random_states_0.pkl", b"states", n * 100)
    log(tmp_path / "project", range(10, 301, 10), nan_at=250)
    assert offered(tmp_path) == names.format(n=2)
    log(tmp_path / "other-project", range(10, 31, 10))
    assert [files.other_checkpoints for files in targets_of(str(tmp_path), SETTINGS)] == [(), ()]


def test_lightning_s_last_checkpoint_is_kept_and_rolled_back(tmp_path, mail):
    with Stepped(tmp_path, notify=mail.url) as daemon:
        run, now = daemon.runs / "lightning_logs/version_0", int(time.time()) - T0 - 400
        last = daemon.runs / "checkpoints/last.ckpt"
        put(last, by_lightning(150), now + 150)
        log(run, range(9, 160, 10), created=now)
        daemon.catch_up()
        last.unlink()
        put(last, by_lightning(200, math.nan), now + 200)
        log(run, range(169, 210, 10), nan_at=170, created=now)
        daemon.catch_up()
    kept = run / "_watcher-kept/checkpoint-150/last.ckpt"
    assert [str(kept) in each.text for each in mail.messages] == [True]
    done = watcher("rollback", daemon.runs, "--force")
    assert (done.stdout, f'ckpt_path="{last}"' in done.stderr) == (f"{last}\n", True)
    assert last.read_bytes() == by_lightning(150)


def test_lightning_logs_a_checkpoint_s_last_step_as_the_one_before(tmp_path):
    put(tmp_path / "checkpoints/epoch=2-step=150.ckpt", by_lightning(150), 150)
    log(tmp_path, range(49, 300, 50), nan_at=170)
    assert offered(tmp_path) == "checkpoints/epoch=2-step=150.ckpt"


def test_a_rollback_leaves_lightning_a_last_checkpoint(tmp_path):
    home = tmp_path / "version_0/checkpoints"
    put(home / "epoch=2.ckpt", by_lightning(150), 150)
    for name in ("epoch=3.ckpt", "last.ckpt"):
        put(home / name, by_lightning(200, math.nan), 200)
    (home / "newest").symlink_to("epoch=3.ckpt")
    log(home.parent, range(9, 210, 10), nan_at=170)
    assert watcher("rollback", home / "epoch=2.ckpt").returncode == 0
    left = {path.name: path.read_bytes() for path in home.iterdir() if path.is_file()}
    assert left == dict.fromkeys(("epoch=2.ckpt", "last.ckpt", "newest"), by_lightning(150))


@pytest.mark.parametrize("kind", ["events", "table"])
@pytest.mark.parametrize(("first", "runs", "faults"), [(159, 1, 0), (9, 2, 1), (109, 2, 1)])
def test_a_resume_into_a_new_version_is_the_same_run(tmp_path, kind, first, runs, faults):
    def table(folder, steps, nan_at=math.inf, created=0):
        rows = (f"{n},{math.nan if n >= nan_at else 1 + 3 / math.sqrt(n + 1)}\n" for n in steps)
        put(folder / "metrics.csv", "step,train_loss\n" + "".join(rows), created + steps[-1])

    write = log if kind == "events" else table
    put(tmp_path / "version_9/checkpoints/epoch=2-step=150.ckpt", by_lightning(150), 150)
    write(tmp_path / "version_9", range(9, 210, 10), nan_at=170)
    newest = put(tmp_path / "version_10/checkpoints/step=300.ckpt", by_lightning(300), 1300)
    write(tmp_path / "version_10", range(first, 310, 10), created=1000)
    found = targets_of(str(tmp_path), SETTINGS)
    assert (len(found), str(newest) in repr(found)) == (runs, True)
    incidents = map(json.loads, watcher("check", tmp_path, "--format", "json").stdout.splitlines())
    assert [each["rule"] for each in incidents] == ["non_finite"] * faults
