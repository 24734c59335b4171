"""A long history is parsed in pieces, and refused in plain words if memory runs out."""

import json
import subprocess
import sys

import pytest

from tests.support.run_folders import dump, history, put, state
from watcher.files.errors import BadFile
from watcher.frameworks.trainer.state_file import open_state

ROWS = history(30_000, every=1)
# Leaves a few times the size of the file, which is less than its rows take.
CAPPED = """
import os, resource, sys, psutil
from watcher.files.errors import BadFile
from watcher.frameworks.trainer.state_file import open_state
limit = psutil.Process().memory_info().vms + 3 * os.path.getsize(sys.argv[1])
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
try:
    open_state(sys.argv[1]).entries()
except BadFile as error:
    print(error)
"""


@pytest.mark.parametrize("extra", [{}, {"text": "}, {" * 20}, {"parts": [{"a": 1}] * 9}])
def test_pieces_add_up_to_the_history(tmp_path, extra):
    rows = [row | extra for row in ROWS]
    assert open_state(str(put(tmp_path / "a.json", json.dumps(state(rows))))).entries() == rows


def test_damage_in_a_late_piece_is_named_by_its_line(tmp_path):
    text = dump(state(ROWS)).replace('"step": 29000', '"step": 29000 1')
    line = text[: text.index("29000 1")].count("\n") + 1
    with pytest.raises(BadFile, match=f"at line {line}$"):
        open_state(str(put(tmp_path / "a.json", text))).entries()


@pytest.mark.parametrize("document", [state(ROWS * 8), ROWS * 8], ids=["state", "bare list"])
def test_a_file_that_does_not_fit_in_memory_is_refused(tmp_path, document):
    path = put(tmp_path / "a.json", json.dumps(document))
    done = subprocess.run([sys.executable, "-c", CAPPED, path], capture_output=True, text=True)
    assert "too large for the memory" in done.stdout, done.stderr
