import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from watcher.rules.expression import ExpressionError, compile_condition


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("kl > 10", ["kl"]),
        ("rewards/margins < 0", ["rewards/margins"]),
        ("rewards/accuracy_reward/mean < 0.1", ["rewards/accuracy_reward/mean"]),
        ("memory(GiB) > 70", ["memory(GiB)"]),
        ("memory/max_active (GiB)>1e3", ["memory/max_active (GiB)"]),
        ("mean(train_speed(iter/s), 5) < .5 and not(loss>1)", ["train_speed(iter/s)", "loss"]),
        ("`eval_rouge-1` < 0.2 or eval_pass@1 < 0.2", ["eval_rouge-1", "eval_pass@1"]),
        ("a / b > 1", ["a", "b"]),
        ("loss/2 > 1e-3 and loss/mean(loss, 20) > 2", ["loss"]),
        ("step > 5 and\n  损失 > 1", ["损失"]),
    ],
)
def test_keys_are_found_as_people_type_them(text, keys):
    assert list(compile_condition(text).keys) == keys


@pytest.mark.parametrize(
    ("logged", "keys"),
    [
        ({"a", "b", "c"}, ("a", "b", "c")),
        ({"a/b", "c"}, ("a/b", "c")),
        ({"a", "b", "c", "a/b/c"}, ("a/b/c",)),
        ({"a"}, ("a/b/c",)),
    ],
)
def test_what_is_logged_decides_whether_a_slash_divides(logged, keys):
    assert compile_condition("a/b/c > 1").given(logged).keys == keys


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (" ", "empty"),
        ("kl >", "cannot read"),
        ("kl = 3", "=="),
        ("kl > 1 && loss > 2", "and, or, not"),
        ("kl > 1 AND loss > 2", "lower case"),
        ("accuracy < 90%", "plain numbers"),
        ("`kl > 1", "unexpected `"),
        ("'rewards/margins' < 0", "backticks"),
        ("loss == nan", "isnan"),
        ("sqrt(loss) > 1", "unknown function sqrt"),
        ("maen(loss, 5) > 1", "did you mean mean"),
        ("mean(loss) > 1", "whole number of rows"),
        ("mean(loss, 2.5) > 1", "whole number of rows"),
        ("max(loss, kl) > 1", "whole number of rows"),
        ("mean(loss, 0) > 1", "1 to 1000"),
        ("change(loss, 1) > 1", "2 to 1000"),
        ("mean(1, 5) > loss", "needs a logged key"),
        ("abs(loss, 2) > 1", "one value"),
        ("loss.real > 1", "attribute access"),
        ("loss[0] > 1", "not allowed"),
        ("1 > 0", "no logged key"),
        ("kl", "not a test"),
        ("kl > 1 or 2", "not a test"),
        ("kl > 1 or " * 200 + "kl > 1", "too long"),
        ("-" * 900 + "kl > 1", "too deeply"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_is_named(text, complaint):
    with pytest.raises(ExpressionError, match=complaint):
        compile_condition(text)


PIECES = [*"()[],.`/*-<>=:1 \0é", "kl", "mean(", "abs(", " or ", " if ", "1e999", "_0_", "None"]


@pytest.mark.filterwarnings("error")
@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=10).map("".join))
def test_any_text_is_refused_clearly_or_has_something_to_judge(text):
    with suppress(ExpressionError):
        assert compile_condition(text + " > 1").alternatives


def test_simpleeval_is_not_loaded_with_the_engine():
    code = "import sys, watcher.history.history; print('simpleeval' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
