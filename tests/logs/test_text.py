"""What a line of JSON or CSV means, however the script wrote it."""

import math

import pytest

from tests.support.run_folders import put
from watcher.files.content import parse
from watcher.logs.cursor import LogCursor
from watcher.logs.formats import format_of
from watcher.logs.parser import ParserOptions


def parsed(tmp_path, name, text):
    path = put(tmp_path / name, text)
    parser = format_of(str(path)).parser(LogCursor(), ParserOptions())
    parser.feed(path.read_bytes(), is_last=True)
    return [(each.row.step, each.row.loss) for each in parser.records], parser.cursor.damaged


@pytest.mark.parametrize(
    ("name", "head", "line"),
    [
        ("a.jsonl", "", '{"loss": 0.0}\n'),
        ("a.jsonl", "", '{"epoch": 1, "loss": 0.0}\n'),
        ("a.csv", "loss\n", "0.0\n"),
        ("a.csv", "lr,loss\n", "0.1,0.0\n"),
    ],
)
def test_without_a_step_every_repeated_line_is_a_row(tmp_path, name, head, line):
    assert parsed(tmp_path, name, head + line * 50) == ([(n, 0) for n in range(1, 51)], 0)


def test_a_line_that_each_rank_writes_with_its_step_is_one_row(tmp_path):
    assert parsed(tmp_path, "a.csv", "step,loss\n1,3\n2,2\n1,3\n2,2\n") == ([(1, 3), (2, 2)], 0)


@pytest.mark.parametrize("word", ["nan", "-nan", "+nan", "NAN", "-NaN", "inf", "-inf", "INF"])
def test_nan_as_printf_writes_it_is_a_value(tmp_path, word):
    ((_, loss),), damaged = parsed(tmp_path, "a.jsonl", f'{{"step": 1, "loss": {word}}}\n')
    assert (repr(loss), damaged) == (repr(float(word)), 0)


def test_the_same_words_in_a_string_stay_text():
    assert parse(rb'{"a": "x\": nan, inf]", "b": [inf]}') == {"a": 'x": nan, inf]', "b": [math.inf]}


@pytest.mark.parametrize("word", ["nano", "info", "1nan", "nan nan"])
def test_other_bare_words_are_damage(tmp_path, word):
    assert parsed(tmp_path, "a.jsonl", f'{{"step": 1, "x": nan, "loss": {word}}}\n') == ([], 1)
