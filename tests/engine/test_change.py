from watcher.engine.change import HighWaterMark, Move
from watcher.model.snapshot import Checkpoint, Snapshot


def test_a_rerun_is_known_though_its_folder_was_first_seen_mid_save():
    def saved(at):
        return Snapshot(step=300, progress_at=at, checkpoints=[Checkpoint("c", 300, at)])

    mark, first = HighWaterMark(300, 10.0, returned=True), saved(10.0)
    # The reader still remembers the step of the run that was deleted.
    saving = Snapshot(step=300, progress_at=10.0, problem="incomplete", saving=True)
    assert mark.follow(first, saving).move is Move.NOTHING
    assert mark.follow(saving, saved(20.0)).move is Move.RESUMED
