import ast
import io
import sys

import pytest
from rich.cells import cell_len

from tests.support.views import ODD_NAMES, broken, healthy, incident
from watcher.cli.check_report import print_report
from watcher.model.incident import Severity
from watcher.model.text import printable


@pytest.fixture
def report(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def printed(*details):
        print_report(details)
        return capsys.readouterr().out

    return printed


def test_a_broken_run_says_what_happened_and_where_to_resume(report):
    assert report(broken("a")).splitlines()[3:] == [
        "",
        "  critical non_finite since step 180",
        "    The loss is NaN, where it had been about 2.1.",
        "    Try: Lower the learning rate.",
        "",
        "  Last good checkpoint: step 150",
        "  Resume with:",
        '    resume_from_checkpoint="/runs/a/checkpoint-150"',
        "",
        "1 run checked: 1 critical",
    ]


def test_the_worst_run_comes_first_and_ended_incidents_count(report):
    spike = incident(rule="loss_spike", severity=Severity.WARNING, end_step=190)
    text = report(healthy("a"), healthy("b", [spike, spike]), broken("c"))
    assert text.index("✗ c") < text.index("! b") < text.index("✓ a")
    assert text.count("warning loss_spike steps 180 to 190, resolved") == 2
    assert text.count("Lower the learning rate") == 2  # once for each run
    assert text.endswith("3 runs checked: 1 critical, 1 recovered, 1 quiet\n")


def test_each_run_names_its_blind_rules_but_a_fix_stands_once(report):
    blind = {"memory_ceiling": "no capacity; set rules.memory_ceiling.limit"}
    text = report(*(healthy(f"r{i}", blind=blind) for i in range(9)), healthy("sighted"))
    assert text.count("blind: memory_ceiling") == 9
    assert text.count("rules.memory_ceiling.limit") == 1
    assert "in r0, r1 and 7 more" in text


@pytest.mark.parametrize("name", [*ODD_NAMES, "very long " * 20 + "name"])
def test_names_stay_text_and_the_argument_pastes_back_to_the_same_path(report, name):
    text = report(broken(name))
    assert f"  /runs/{printable(name)}\n" in text
    assert "\x1b" not in text
    [argument] = [line for line in text.splitlines() if "resume_from_checkpoint=" in line]
    assert ast.literal_eval(argument.partition("=")[2]) == f"/runs/{name}/checkpoint-150"


def test_prose_wraps_to_the_terminal_in_wide_characters_too(report):
    text = report(healthy("实验", [incident(message="损失 发散了 " * 30, advice="word " * 50)]))
    assert max(map(cell_len, text.splitlines())) <= 80
    assert text.count("发散了") == 30


def test_an_ascii_terminal_gets_ascii_marks_and_no_sparkline(monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="ascii", errors="backslashreplace")
    monkeypatch.setattr(sys, "stdout", stdout)
    print_report([broken("实")])
    assert stdout.buffer.getvalue().startswith(b"x \\u5b9e")
    assert b"  loss 5 to NaN\n" in stdout.buffer.getvalue()
