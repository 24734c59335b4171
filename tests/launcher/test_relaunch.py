import shlex
import subprocess

import pytest

from watcher.launcher.relaunch import UnusableWords, resumed_command

ODD = "out/it's $(here) 1.pt"


@pytest.fixture(autouse=True)
def scripts(tmp_path, monkeypatch):
    """`python` notes its arguments."""
    files = {
        "python": '#!/bin/sh\nprintf "%s\\n" "$@" > got\n',
        "passes.sh": '#!/bin/sh\npython train.py "$@"\n',
        "ignores.sh": "#!/usr/bin/env bash\npython train.py\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "command",
    [
        "python train.py",
        "bash passes.sh",
        "./passes.sh",
        "bash -c 'python train.py'",
        "env A=1 sh -ec 'python train.py;'",
        "bash -c 'cd . && python train.py 2>&1 | tee train.log'",
        "bash -o pipefail -c 'A=$(echo 1 | cat) python train.py &> log; echo \"a; b\" # python'",
        "bash -c '(python \\\n train.py) | cat'",
        "bash -c 'python prepare.py && python train.py \"$@\"'",
        "bash -c 'python \"$@\"' name train.py",
        "bash -c './passes.sh'",
    ],
)
def test_the_words_reach_the_training_script(tmp_path, command):
    resumed = resumed_command(shlex.split(command), "--from={checkpoint} 'a b'", ODD)
    subprocess.run(resumed, check=True, capture_output=True)
    assert (tmp_path / "got").read_text().splitlines() == ["train.py", f"--from={ODD}", "a b"]


@pytest.mark.parametrize(
    "command",
    [
        "bash ignores.sh",
        "ignores.sh",
        "srun ./ignores.sh",
        "bash -c './ignores.sh'",
        "bash -c 'python train.py && python test.py'",
        "bash -c 'for seed in 1 2; do python train.py $seed; done'",
        "bash -c 'cd a; make'",
    ],
)
def test_words_that_might_not_arrive_are_refused(command):
    with pytest.raises(UnusableWords, match=r'put "\$@"'):
        resumed_command(shlex.split(command), "--resume", None)
    assert resumed_command(shlex.split(command), "", None) == shlex.split(command)
