import pytest

from tests.support.job_logs import OOM, bar, raised
from tests.support.run_folders import T0, put
from watcher.jobs.output.follower import OutputFollower


@pytest.mark.parametrize("steps_more", [0, 1])
def test_a_rerun_that_overwrites_its_log_and_never_pauses_is_read_whole(tmp_path, steps_more):
    path, follower = tmp_path / "train.log", OutputFollower()

    def look(text, at):
        put(path, text, at)
        follower.look([str(path)], at_once=False)
        (log,) = follower.printed()
        return log.failure and log.failure.cause

    assert look(bar(0, 60) + raised(OOM), at=100) == "gpu_memory"
    for step in (10, 30, 50):
        assert look(bar(0, step), at=200 + step) is None
        follower.note_progress(T0 + 200 + step)
    crashed = bar(0, 60 + steps_more) + raised(OOM)
    look(crashed, at=300)
    assert look(crashed, at=300) == "gpu_memory"
