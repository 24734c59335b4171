"""Which folder names stand for one training."""

import shlex
import subprocess
import sys

import pytest

from watcher.launcher.injected import identity
from watcher.launcher.injected.identity import without_stamps


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("run-20260101-235959", "run-20260102-000105"),
        ("outputs/2026-01-01/23-59-59/model", "outputs/2026-01-02/00-01-05/model"),
        ("v0-20260101-235959", "v1-20260102-000105"),
        ("2026-01-01T23:59:59.123456", "2026-01-02T00:01:05.654321"),
        ("2026-01-01 23:59", "2026-01-02 00:01"),
        ("gpt_1767225600", "gpt_1767225661"),
        ("gpt_1767225600.25", "gpt_1767225661.125"),
        ("gpt_235959", "gpt_000105"),
        ("gpt_0101_2359", "gpt_0102_0001"),
        ("Jan01_23-59-59", "Jan02_00-01-05"),
        ("run-3fa85f64", "run-9b1deb4d"),
    ],
)
def test_a_time_or_a_random_id_makes_no_other_training(first, second):
    assert without_stamps(f"/data/{first}") == without_stamps(f"/data/{second}")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("trial-0", "trial-1"),
        ("fold1-20260101-235959", "fold2-20260102-000105"),
        ("20260101-235959_1", "20260102-000105_2"),
        ("lr0.000101", "lr0.000102"),
        ("lr1e-05", "lr2e-05"),
        ("seed-1234", "seed-1235"),
        ("steps-100000", "steps-200000"),
        ("sft", "dpo"),
    ],
)
def test_a_counter_or_a_setting_does(first, second):
    assert without_stamps(f"/data/{first}") != without_stamps(f"/data/{second}")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("for rate in [0.1, 0.003]: train(rate)", True),
        ("for name, rate in (('a', 0.1), ('b', 0.3)): train(rate)", True),
        ("grid = {'rate': [0.1, 0.3], 'size': [8]}; train(0.1)", True),
        ("trials = [{'name': 'a', 'rate': 0.1}, {'name': 'b', 'rate': 0.3}]; train(0.1)", True),
        ("settings = {'rate': 0.1, 'decay': 0.01, 'betas': (0.9, 0.99)}; train(0.1)", False),
        ("for fold in (0, 1, 2): train(0.1)", False),
    ],
)
def test_a_rate_that_the_script_lists_among_others_is_known(source, expected):
    program = f"from {identity.__name__} import is_one_of_several as f\n"
    program += f"train = lambda rate: print(f(rate))\n{source}"
    assert subprocess.getoutput(shlex.join([sys.executable, "-c", program])).split()[0] == str(
        expected
    )
