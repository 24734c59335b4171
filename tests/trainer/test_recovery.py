"""Advice followed to the letter, and endings, with the real Trainer in this process."""

import math
import re
import shlex
import sys

import pytest

from tests.support.daemon import Daemon, titles, watcher
from tests.support.training import Training, checkpoints
from tests.support.waiting import wait_for
from watcher.judging import judge_folder

pytestmark = pytest.mark.trainer

SHORT = "--steps 60 --save-steps 10 --eval-steps 10"
RULES = {"throughput_drop": "off"}


def trainer_for(run, flags="", **hooks):
    """Each hook is given the trainer."""
    from transformers import TrainerCallback

    from tests.support.train import make_trainer, parse_options

    trainer = make_trainer(parse_options(["--output-dir", str(run), *f"{SHORT} {flags}".split()]))
    methods = {
        name: lambda *_, hook=hook, **__: hook(trainer) and None for name, hook in hooks.items()
    }
    trainer.add_callback(type("Hooks", (TrainerCallback,), methods))
    return trainer


def in_step_with(daemon):
    return lambda trainer: daemon.wait_for_step("gpt", trainer.state.global_step)


@pytest.fixture
def daemon(tmp_path, mail):
    with Daemon(tmp_path, notify=mail.url, rules=RULES, keep_last_good=True) as daemon:
        yield daemon


@pytest.mark.parametrize("way", ["command", "argument", "bare"])
def test_the_alerts_way_back_ends_in_a_healthy_run(daemon, mail, way):
    run = daemon.runs / "gpt"

    def wait_until_kept(trainer):
        step = trainer.state.global_step
        wait_for(lambda: step > 20 or (run / f"_watcher-kept/checkpoint-{step}").exists())
        daemon.wait_for_step("gpt", step)

    flags = "--save-total-limit 2"
    trainer_for(run, f"{flags} --fault nan --fault-step 23", on_save=wait_until_kept).train()
    daemon.catch_up()
    assert checkpoints(run) == ["checkpoint-50", "checkpoint-60"]

    alert = mail.messages[0].text
    if way == "command":
        words = shlex.split(re.search(r"watcher (run --resume .*) YOUR_COMMAND", alert)[1])
        script = [sys.executable, "-m", "tests.support.train", "--output-dir", run]
        assert watcher(*words, *script, *f"{SHORT} {flags}".split()).returncode == 0
    else:
        others = watcher(*shlex.split(re.search(r"watcher (check \S+)", alert)[1])).stdout
        done = watcher(*shlex.split(re.search(r"watcher (rollback \S+)", others)[1]))
        assert (done.returncode, checkpoints(run)) == (0, ["checkpoint-20"])
        path = re.search(r'resume_from_checkpoint="(.*?)"', others)[1]
        trainer_for(run, flags, on_save=in_step_with(daemon)).train(way == "bare" or path)
    daemon.catch_up()
    assert checkpoints(run) == ["checkpoint-50", "checkpoint-60"]
    assert watcher("check", run).returncode == 0
    assert titles(mail)[-1] == "gpt: finished"


def test_nan_after_the_last_logged_row_is_critical(daemon, mail):
    flags = "--logging-steps 25 --fault nan --fault-step 55"
    trainer = trainer_for(daemon.runs / "gpt", flags, on_save=in_step_with(daemon))
    trainer.args.eval_strategy = "no"
    trainer.train()
    daemon.catch_up()
    assert titles(mail) == [
        "[critical] gpt: bad_checkpoint, NaN in the weights at step 60",
        "gpt: finished with an open incident",
    ]
    assert "the 10 steps after the last logged loss" in mail.messages[1].text
    assert watcher("last-good", daemon.runs / "gpt").stdout.endswith("checkpoint-50\n")


def test_weights_copied_at_each_save_give_one_real_finish(daemon, mail):
    def copy(trainer):
        trainer.save_model()
        daemon.catch_up()

    trainer_for(daemon.runs / "gpt", "--steps 30", on_save=copy).train()
    daemon.catch_up()
    assert titles(mail) == ["gpt: finished"]
    assert "Took" in mail.messages[0].text


def test_the_arguments_and_weights_are_read_without_torch(tmp_path):
    trainer = trainer_for(tmp_path, "--steps 20 --save-total-limit 2")
    trainer.args.save_only_model = True
    trainer.train()
    run = judge_folder(str(tmp_path))
    assert (run.seen.schedule.save_strategy, run.seen.schedule.save_total_limit) == ("steps", 2)
    assert [each.integrity for each in run.checkpoints] == ["verified"] * 2
    assert "no optimizer state" in watcher("last-good", tmp_path).stderr


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_what_torch_saves(tmp_path, dtype):
    import torch

    from watcher.checkpoints.weights.verify import files_of, verify

    def found(value, keep=None):
        file = tmp_path / "pytorch_model.bin"
        tensors = {f"w{n}": torch.ones(9, 9, dtype=getattr(torch, dtype)) for n in range(300)}
        torch.save({"ids": torch.full([9], -1), **tensors, "last": tensors["w0"] * value}, file)
        file.write_bytes(file.read_bytes()[:keep])
        result = verify(str(tmp_path), files_of(str(tmp_path)))
        return result.flaw.value if result.flaw else result.integrity

    assert [found(2), found(math.nan), found(2, -1)] == ["verified", "non-finite", "damaged"]


@pytest.mark.filterwarnings("ignore:torch.distributed")
def test_what_a_distributed_checkpoint_saves(tmp_path):
    import torch
    from torch.distributed import checkpoint

    from watcher.checkpoints.weights.verify import files_of, verify

    folder = tmp_path / "pytorch_model_fsdp_0"
    checkpoint.save({"w": torch.ones(9), "step": 3}, checkpoint_id=folder, no_dist=True)
    assert verify(str(tmp_path), files_of(str(tmp_path))).integrity == "verified"
    (shard,) = folder.glob("*.distcp")
    shard.write_bytes(shard.read_bytes()[:-5])
    assert "cut short" in verify(str(tmp_path), files_of(str(tmp_path))).reason


@pytest.mark.parametrize("flags", ["", "--callback"])
def test_a_run_that_is_still_training_is_not_rolled_back(tmp_path, flags):
    run = tmp_path / "gpt"
    flags += " --save-steps 10 --fault nan --fault-step 13 --hold-after 30"
    with Training(run, flags, "--until", tmp_path / "never"):
        wait_for((run / "checkpoint-30/trainer_state.json").exists, 300)
        done = watcher("rollback", run)
    assert (done.returncode, "still training, in process" in done.stderr) == (1, True)
    assert watcher("rollback", run).stdout == f"{run}/checkpoint-10\n"
