"""`watcher run` in a batch script, as the manual has it."""

import os
import shlex

import pytest

from tests.support import slurm
from tests.support.daemon import REPOSITORY, WATCHER, titles
from tests.support.launching import PATIENCE, replay, start_steps
from tests.support.waiting import wait_for

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.skipif(not slurm.is_available(), reason="needs Slurm's programs, and root"),
]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with slurm.Cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.mark.parametrize(
    ("scancel", "srun", "cause"),
    [("", "", "cancelled"), ("--batch --signal=USR1", "", "SIGUSR1"), ("", "srun", "cancelled")],
)
def test_a_crash_is_restarted_and_what_slurm_ends_is_not(
    cluster, tmp_path, mail, scancel, srun, cause
):
    run, output = tmp_path / "run", tmp_path / "job.out"
    flags = ["run", "--notify", mail.url, "--restarts", "3", "--", *srun.split()]
    command = shlex.join([*WATCHER, *flags, *replay(run, "oom", "requeue@230")])
    variables = f"PYTHONPATH={REPOSITORY} XDG_STATE_HOME={tmp_path}"
    job = cluster.submit(f"export {variables}\nexec {command}", tmp_path, f"--output={output}")
    wait_for(lambda: os.path.exists(output) and "waiting for" in output.read_text(), PATIENCE)
    cluster.run("scancel", *scancel.split(), job)
    wait_for(lambda: cluster.state(job) in ("CANCELLED", "FAILED"), PATIENCE)
    print(output.read_text())
    assert start_steps(run) == [0, 150]
    restart, ending = mail.messages
    assert "out of GPU memory" in restart.title
    assert "not restarted" in titles(mail)[1]
    assert cause in ending.text
