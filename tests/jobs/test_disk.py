import os

import psutil

from tests.support.run_folders import put
from tests.support.storage_calls import counted_calls
from watcher.jobs.probes.disk import DiskProbe
from watcher.model.snapshot import Checkpoint


def test_it_sizes_the_checkpoint_and_names_one_mount(tmp_path):
    put(tmp_path / "a/checkpoint-1/model", bytes(1000))
    put(tmp_path / "a/checkpoint-1/shards/0", bytes(234))
    put(tmp_path / "b/step=1.ckpt", bytes(1234))
    paths = [tmp_path / name for name in ("a/checkpoint-1", "b/step=1.ckpt", "gone/checkpoint-1")]
    disks = DiskProbe().measure({str(p.parent): Checkpoint(str(p), 1, 0.0) for p in paths})
    first, second = disks.values()
    assert (first, first.checkpoint_bytes) == (second, 1234)
    assert os.path.ismount(first.mount)
    assert 0 < first.free <= psutil.disk_usage(str(tmp_path)).total


def test_thousands_of_runs_cost_one_call_until_one_saves(tmp_path):
    files = [put(tmp_path / f"{n}.ckpt") for n in range(4200)]
    newest = {}
    for file in files:
        run = file.with_suffix("")
        run.mkdir()
        newest[str(run)] = Checkpoint(str(file), 1, 0.0)
    probe = DiskProbe()
    probe.measure(newest)
    with counted_calls(tmp_path) as calls:
        assert len(probe.measure(newest)) == 4200
    assert len(calls) == 1
    newest[str(run)] = Checkpoint(str(put(file, bytes(9))), 2, 1.0)
    assert probe.measure(newest)[str(run)].checkpoint_bytes == 9
