"""`watcher run` on the real Trainer, unedited, in a Python that does not have watcher."""

import os
import re
import shlex
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.daemon import REPOSITORY, titles, watcher
from tests.support.launching import Launch, first_launch_only, start_steps
from tests.support.loopback import reserve_port
from tests.support.training import checkpoints, read_log

pytestmark = pytest.mark.trainer

SCRIPT = REPOSITORY / "tests/support/train.py"
_RECORDED = REPOSITORY.parent / "shared/recorded/train.py"
ORIGINAL = _RECORDED if _RECORDED.exists() else SCRIPT
TRANSFORMERS_4 = Path(os.environ.get("TRANSFORMERS_4", Path(sys.prefix, "transformers-4")))
# The rate warms up to 1, and the loss diverges from about step 80.
TOO_HOT = "--learning-rate 1 --warmup-steps 280 --save-steps 25"
RULES = {"throughput_drop": "off", "memory_ceiling": "off", "disk_space": "off"}


def python_without_watcher(folder, *first):
    """It borrows the installed packages, but not the editable install of watcher."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    installed = [each for each in sys.path if each.endswith("site-packages")]
    (packages / "borrowed.pth").write_text("\n".join(map(str, [*first, *installed])))
    python = folder / "bin/python"
    assert subprocess.run([python, "-Ic", "import watcher"], capture_output=True).returncode
    return python


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return python_without_watcher(tmp_path_factory.mktemp("python"))


@pytest.fixture(scope="module")
def old_python(tmp_path_factory):
    if not TRANSFORMERS_4.is_dir():
        pytest.skip("`make test-trainer` installs transformers 4")
    # Trainer imports these if they are there, and the borrowed ones are too new for it.
    hide = "import sys; sys.modules.update(datasets=None, peft=None)"
    return python_without_watcher(tmp_path_factory.mktemp("old"), TRANSFORMERS_4, hide)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "gpt"


@pytest.fixture
def watch(tmp_path, mail):
    def to_the_end(command, flags="", rules=RULES, status=0):
        loopback = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        options = {"notify": [mail.url], "rules": rules, "environment": loopback}
        with Launch(tmp_path, command, flags, **options) as job:
            assert job.finish() == status
        assert "training goes on" not in job.output
        return job.output

    return to_the_end


def training(run, flags, script=SCRIPT):
    return [script, "--output-dir", run, *flags.split()]


def rates(run):
    """For each launch, the rate at each logged step."""
    launches = {}
    for line in read_log(run, "log"):
        if "learning_rate" in line["logs"]:
            launches.setdefault(line["launch"], {})[line["step"]] = line["logs"]["learning_rate"]
    return list(launches.values())


def assert_healthy(run, mail):
    assert titles(mail)[-1] == "gpt: finished"
    assert watcher("check", run).returncode == 0
    assert read_log(run, "log")[-2]["logs"]["eval_loss"] < 1.3


@pytest.mark.parametrize(("fault", "ranks"), [("hang", 1), ("nan", 1), ("crash", 2)])
def test_a_fault_in_the_first_launch_is_healed(watch, python, run, mail, fault, ranks):
    with reserve_port() as holder:
        address = f"--master-addr 127.0.0.1 --master-port {holder.getsockname()[1]}"
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 {address}".split() * (ranks - 1)
    command = [python, *torchrun, *training(run, "--save-total-limit 2", ORIGINAL)]
    rules = RULES | ({"stall": {"after": "10s"}} if fault == "hang" else {})
    watch(first_launch_only(command, f"--fault {fault}", f"{run}.once"), "--restarts 2", rules)
    assert start_steps(run) == [0, 150]
    assert checkpoints(run) == ["checkpoint-250", "checkpoint-300"]
    assert len(mail.messages) == 2
    assert "restart 1 of 2" in titles(mail)[0]
    assert_healthy(run, mail)


def test_too_high_a_rate_is_lowered(watch, python, run, mail):
    command = [python, *training(run, f"{TOO_HOT} --save-total-limit 2")]
    watch(command, "--restarts 2 --lr-scale 0.1")
    assert len(start_steps(run)) == 2
    assert rates(run)[-1][200] == pytest.approx(0.1 * 200 / 280, rel=0.01)
    assert_healthy(run, mail)


def test_the_advised_lower_rate_works_and_survives_a_restart(watch, python, run, mail):
    command = [python, *training(run, TOO_HOT)]
    watch(command)
    advised = re.findall(r"watcher run (--resume .*) -- YOUR_COMMAND", mail.messages[-1].text)[0]
    back_to = int(shlex.split(advised)[1].rpartition("-")[2])

    crashing = first_launch_only(command, "--fault crash --fault-step 230", f"{run}.once")
    watch(crashing, f"{advised} --restarts 1")
    assert start_steps(run) == [0, back_to, 225]
    hot, *cooled = rates(run)
    for launch in cooled:
        assert launch == pytest.approx({step: 0.1 * hot[step] for step in launch})
    assert_healthy(run, mail)


def test_a_script_with_its_own_callback_gets_no_second_and_its_error_is_told_once(watch, run, mail):
    flags = training(run, "--callback --fault key-error --fault-step 8")[1:]
    watch([sys.executable, "-m", "tests.support.train", *flags], status=1)
    assert start_steps(run) == [0]
    (title,) = titles(mail)
    assert "uncaught KeyError" in title


def test_transformers_4_is_healed_of_nan_after_its_last_logged_row(watch, old_python, run, mail):
    flags = "--steps 60 --save-steps 20 --save-total-limit 1 --logging-steps 25 --eval-steps 50"
    # Without it, this release cannot read its own random state with today's torch.
    command = ["env", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1", old_python, *training(run, flags)]
    command = first_launch_only(command, "--fault nan --fault-step 55", f"{run}.once")
    watch(command, "--restarts 1 --lr-scale 0.5")
    assert '"transformers_version": "4.' in (run / "checkpoint-60/config.json").read_text()
    assert start_steps(run) == [0, 40]
    first, second = rates(run)
    assert second[50] == first[50]  # dropping comes before any cut
    assert "NaN in the weights" in mail.messages[0].text
    assert titles(mail)[1:] == ["gpt: finished"]
