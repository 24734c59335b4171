"""Splitting printed lines, where one is cut as an earlier one with other digits was."""

import pytest

from watcher.logs.printed_parts import parts_of


@pytest.mark.parametrize(
    "parts",
    [
        ("step ", "#0", " top# ", "0.#", ""),
        ("", "#,234", " of ", "1e-0#", " loss ", "nan", " INFO"),
        ("no number but v#",),
    ],
)
def test_every_line_of_a_layout_keeps_its_own_digits(parts):
    for digit in "15927":
        expected = tuple(each.replace("#", digit).encode() for each in parts)
        assert parts_of(b"".join(expected)) == expected
