"""Usage, and the small commands."""

import subprocess

import pytest

from tests.support.daemon import watcher
from watcher import __version__
from watcher.cli.main import main


def test_version():
    assert watcher("--version").stdout == f"watcher {__version__}\n"


@pytest.mark.parametrize("arguments", [[], ["status"], ["nonsense"], ["--config", "absent.yaml"]])
def test_bad_usage_exits_2(arguments):
    result = watcher(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["gpt"], "--for"),
        (["gpt", "--for", "soon"], "--for"),
        (["gpt", "--for", "1h", "--rule", "stal"], "there is no rule stal"),
        (["--end", "7"], "no silence 7"),
    ],
)
def test_a_bad_silence_names_the_cause(tmp_path, capsys, arguments, cause):
    (tmp_path / "cfg.yaml").write_text("watch: runs\nstate_dir: state\n")
    assert main(["silence", *arguments, "--config", str(tmp_path / "cfg.yaml")]) == 2
    assert cause in capsys.readouterr().err


def test_bash_completes_a_command():
    ask = "COMP_WORDS=(watcher last); COMP_CWORD=1; _shtab_watcher; echo $COMPREPLY"
    script = f"{watcher('completion', 'bash').stdout}\n{ask}"
    assert subprocess.check_output(["bash", "-c", script], text=True) == "last-good\n"


def test_the_demo_shows_each_fault_and_ends_by_itself():
    result = watcher("demo")
    assert (result.returncode, result.stderr) == (0, "")
    for title in ("nan: non_finite", "spike: loss_spike", "hang: stall", "healthy: finished"):
        assert title in result.stdout
    assert "] healthy:" not in result.stdout
