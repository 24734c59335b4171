"""The files that hold the examples of a dropped step."""

import os
from types import SimpleNamespace

from watcher.launcher.injected.examples import write_batches


def test_only_their_owner_can_read_them(tmp_path):
    training, ranks = SimpleNamespace(folder=str(tmp_path)), SimpleNamespace(rank=0)
    folder = write_batches(None, SimpleNamespace(training=training, ranks=ranks), 7, [])
    assert os.listdir(folder) == ["step-7-rank-0.jsonl"]
    assert os.stat(folder).st_mode & 0o077 == 0
