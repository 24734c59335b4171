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
    assert titles(mail)[1:] == ["plain_loop.py: finished"]


def test_a_relaunch_that_prints_the_broken_epoch_again_is_not_taken_for_broken(tmp_path, mail):
    (script := tmp_path / "train.py").write_text(f"""if True:
        import sys, time
        for epoch in range(5, 10) if sys.argv[1:] else range(6):
            loss = "nan" if epoch == 5 and not sys.argv[1:] else 4 * 0.8**epoch
            print(f"epoch {{epoch}}: loss={{loss}}")
            open({str(tmp_path / "step_0.pt")!r}, "a").write("weights" * (epoch == 0))
            time.sleep(60 if loss == "nan" else 0.4)
    """)
    flags = "--restarts 2 --resume-with={checkpoint}"
    with Launch(
        tmp_path, [sys.executable, script], flags, notify=[mail.url], scan_interval="0.1s"
    ) as job:
        assert job.finish() == 0
    restart, finish = titles(mail)
    assert ("restart 1 of 2" in restart, finish) == (True, "train.py: finished")
