import os
import subprocess

import pytest

from watcher.model.text import command_line, printable

NAMES = ["plain", "a b", "a\xa0b", "a\tb", '-it\'s\n100% \\n $(x) `y` "é"', "caf\udce9 1"]


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_a_printed_command_gives_the_shell_the_very_names(shell):
    line = command_line("printf", "%s|", *NAMES)
    assert printable(line) == line
    assert os.fsdecode(subprocess.check_output([shell, "-c", line])).split("|")[:-1] == NAMES
