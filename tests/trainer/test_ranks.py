"""How two real ranks take a stop request."""

import pytest

from tests.support.training import PATIENCE, Training, checkpoints, launch_of, read_log
from tests.support.waiting import wait_for
from watcher.actions.stop import request_stop
from watcher.model.snapshot import STOP_REQUEST

pytestmark = pytest.mark.trainer


def train_and_ask(run, flags):
    """Both ranks wait after step 16 until the request is there. Step 20 logs and saves."""
    flags += " --steps 30 --save-steps 10 --save-total-limit 1 --hold-after 16 --until"
    with Training(run, flags, run / STOP_REQUEST, ranks=2) as training:
        wait_for(lambda: any(row["step"] == 15 for row in read_log(run, "log")), PATIENCE)
        request_stop(str(run), launch_of(run), "non_finite")
        return training.finish()


def test_both_stop_at_the_next_logged_step_without_saving(tmp_path):
    printed = train_and_ask(tmp_path, "--callback")
    assert all(f"rank {rank} of 2 ended at step 20" in printed for rank in (0, 1))
    assert checkpoints(tmp_path) == ["checkpoint-10"]
    assert len(read_log(tmp_path, "start")) == 1


def test_nobody_stops_or_hangs_when_one_rank_lacks_the_callback(tmp_path):
    printed = train_and_ask(tmp_path, "--callback-on-rank 0")
    assert all(f"rank {rank} of 2 ended at step 30" in printed for rank in (0, 1))
    assert "only if every rank has the callback" in printed
