import json
import os

import pytest

from watcher.actions.stop import request_stop
from watcher.model.action import ActionError
from watcher.model.snapshot import STOP_REQUEST, Process


def test_the_newest_request_names_its_launch(tmp_path):
    request_stop(str(tmp_path), Process("node", 1, "first"), "old")
    request_stop(str(tmp_path), Process("node", 1, "second"), "non_finite \udcff")
    assert os.listdir(tmp_path) == [STOP_REQUEST]
    request = json.loads((tmp_path / STOP_REQUEST).read_text())
    assert request == {"launch": "second", "reason": "non_finite \udcff"}


def test_a_symlink_is_replaced_and_not_written_through(tmp_path):
    (tmp_path / "data").write_text("mine")
    (tmp_path / STOP_REQUEST).symlink_to(tmp_path / "data")
    request_stop(str(tmp_path), Process("node", 1, "launch"), "")
    assert (tmp_path / "data").read_text() == "mine"


def test_a_failure_names_its_cause_and_leaves_nothing(tmp_path):
    (tmp_path / STOP_REQUEST).mkdir()
    with pytest.raises(ActionError, match="Is a directory"):
        request_stop(str(tmp_path), Process("node", 1, "launch"), "")
    assert os.listdir(tmp_path) == [STOP_REQUEST]
