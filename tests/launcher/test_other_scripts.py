"""`--restarts` and `--resume-with` on a script that only prints its loss."""

import re
import sys

import pytest

from tests.support.daemon import REPOSITORY, titles
from tests.support.launching import Launch


@pytest.fixture
def starts(tmp_path, mail):
    def of(name, fault, words, **config):
        script = REPOSITORY / "tests/support/plain_loop.py"
        command = [sys.executable, script, tmp_path / "out", name, fault]
        flags = f"--restarts 1 --resume-with='{words}'"
        with Launch(tmp_path, command, flags, notify=[mail.url], **config) as job:
            assert job.finish() == 0
        return [int(each) for each in re.findall(r"starting after (\d+)", job.output)]

    return of


def test_a_hang_is_resumed(starts, mail):
    assert starts("ckpt.pt", "hang", "--resume", rules={"stall": {"after": "3s"}}) == [0, 200]
    restart, finish = titles(mail)
    assert "hung" in restart
    assert finish == "plain_loop.py: finished"


def test_nan_is_resumed_from_a_checkpoint_before_it(starts, mail):
    assert starts("step_{step}.pt", "nan", "--resume {checkpoint}") == [0, 200]
    restart, finish = titles(mail)
    assert "non_finite" in restart
    assert finish == "plain_loop.py: finished"


def test_a_script_that_prints_nothing_is_resumed_from_its_last_save(starts, mail):
    assert starts("ckpt_{step}.pt", "silent", "--resume {checkpoint}") == [0, 200]
    assert "resume from ckpt_200.pt" in mail.messages[0].text
