"""Usage, and the small commands."""

import re
import subprocess
import sys

import pytest

from tests.support.daemon import watcher
from watcher import __version__
from watcher.cli.main import build_parser, main


def test_version():
    assert watcher("--version").stdout == f"watcher {__version__}\n"


@pytest.mark.parametrize("arguments", [[], ["status"], ["nonsense"], ["--config", "absent.yaml"]])
def test_bad_usage_exits_2(tmp_path, arguments):
    result = watcher(*arguments, cwd=tmp_path)  # the clone may hold a watcher.yaml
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
    healed = r"tonight: non_finite.*restart 1 of 1.*checkpoint-150.*tonight: finished\n"
    assert re.search(healed, result.stdout, re.DOTALL)
    assert "] healthy:" not in result.stdout


def test_help_lists_every_command_in_a_group():
    parser = build_parser()
    (commands,) = [action for action in parser._actions if action.dest == "command"]
    listed = re.findall(r"(?m)^  ([a-z-]+)  ", parser.epilog)
    assert {*listed, "deliver-unsent"} == set(commands.choices)  # that one is watcher's own


@pytest.mark.parametrize(
    ("pretend", "words"),
    [("sys.platform = 'darwin'", "needs Linux"), ("sys.version_info = (3, 9, 0)", "Python 3.11")],
)
def test_an_unsupported_system_is_told_so(tmp_path, pretend, words):
    script = f"import sys, watcher.__main__ as entry; {pretend}; sys.exit(entry.main())"
    done = subprocess.run(
        [sys.executable, "-c", script, "watch", tmp_path],
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, words in done.stderr, done.stderr.count("\n")) == (2, True, 1)


@pytest.mark.parametrize(("error", "said"), [(MemoryError, "out of memory"), (KeyError, "failed")])
def test_a_failure_of_watcher_is_not_taken_for_a_fault(monkeypatch, capsys, error, said):
    class Breaking:
        def write(self, _):
            raise error

    monkeypatch.setattr(sys, "stdout", Breaking())
    assert main(["schema"]) == 2
    assert said in capsys.readouterr().err
