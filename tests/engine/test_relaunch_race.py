"""A relaunch writes its first line between the stamp of the log and the read of it."""

from tests.support.run_folders import T0, append, event, history, logged
from watcher.engine.run import Run
from watcher.engine.step import Inputs, step
from watcher.history.read import read
from watcher.scan.discovery import find_targets
from watcher.settings import Watch


def test_it_is_a_resume_and_ends_the_old_launchs_incident(tmp_path):
    log, watch = tmp_path / "_watcher_log.jsonl", Watch(path=str(tmp_path))
    lines = [event("start", 0, 0), *map(logged, history(300))]
    append(log, [*lines, event("end", 300, 3001, nan_weight="wte")], 3001)
    run, (files,) = Run(path=str(tmp_path), name="gpt"), find_targets(str(tmp_path))
    step(run, Inputs(snapshot=read(files, watch)), T0 + 3002, watch)
    assert run.ended and run.troubles

    append(log, [{}], 3001)  # another stamp with the same time, so that the log is read again
    (files,) = find_targets(str(tmp_path))
    append(log, [event("start", 200, 3010, launch="b")], 3010)
    snapshot = read(files, watch, run.seen)
    step(run, Inputs(snapshot=snapshot), T0 + 3011, watch)
    assert (run.seen.step, run.ended, run.troubles) == (200, False, [])
