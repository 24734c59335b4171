import os
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.config import errors, full_example, load
from watcher.config.errors import ConfigError
from watcher.config.load import load_config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    text = newline.join(["---", "watch:", "  - /données/実験", ""])
    assert load(tmp_path, text.encode(encoding)).watch[0].path == "/données/実験"


def test_anchors_and_merge_keys(tmp_path):
    text = """
        x-careful: &careful {keep_last_good: true, stop: true}
        x-loose: &loose {stop: false, rules: {stall: off}}
        watch:
          - {<<: [*careful, *loose], path: /a}
          - {keep_last_good: false, <<: *careful, path: /b}
    """
    a, b = load(tmp_path, text).watch
    assert (a.keep_last_good, a.stop, a.rules.stall.enabled) == (True, ("non_finite",), False)
    assert (b.keep_last_good, b.stop) == (False, ("non_finite",))


def test_every_line_indented_with_a_tab_is_named(tmp_path):
    assert errors(tmp_path, b"watch:\n\t- /a\nrules:\n\tstall: off\n") == [
        "2: YAML allows no tab here; use spaces",
        "4: YAML allows no tab here; use spaces",
    ]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
REFUSED = {
    "tab after a colon": (b"watch: /a\nstop:\ttrue", 2, "no tab"),
    "unclosed quote": (b'stop: on\nwatch: "/a\n\nhttp: off\n', 2, "quote"),
    "unclosed bracket": (b"watch: [/a\nstop: on\n", 1, "closing bracket"),
    "indentation": (b"watch:\n  - /a\n stop: on\n", 3, "indentation"),
    "unquoted glob": (b"watch:\n  - */runs\n", 2, "quote"),
    "no-break space": ("watch:\n\xa0\xa0- /a".encode(), 2, "no-break space"),
    "no-break space after a key": ("watch:\n- path:\xa0/a".encode(), 2, "no-break space"),
    "fence": (b"```yaml\nwatch: /a\n```", 1, "Markdown fence"),
    "latin-1": (b"stop: on\nwatch: /caf\xe9\n", 2, "save the file as UTF-8"),
    "control character": (b"watch: /a\n\x1b\n", 2, "control character"),
    "bad escape": (b'watch: "\\UFFFFFFFF"', 1, "backslash"),
    "two documents": (b"watch: /a\n---\nwatch: /b\n", 3, "second YAML document"),
    "python tag": (b"watch: !!python/name:os.getcwd x", 1, "tags"),
    "merge of a list": (b"watch: /a\nrules: {<<: [x]}", 2, "only mappings"),
    "alias cycle": (b"watch: &a [*a]", 1, "no anchor"),
    "alias bomb": (BOMB.encode(), 14, "more than 50,000 values"),
    "long aliased text": (b"a: &a " + b"x" * 99_000 + b"\nb: [" + b"*a," * 99 + b"]", 2, "50,000"),
    "destinations": (b"watch: /a\nnotify: [" + b"x," * 201 + b"]", 2, "more than 200"),
    "depth": (b"watch: " + b"[" * 100_000, 1, "levels deep"),
    "size": (b"#" * 300_000, 1, "larger than 256 KiB"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals_name_the_line_and_the_cause(tmp_path, case):
    data, line, words = REFUSED[case]
    (error,) = errors(tmp_path, data)
    assert error.startswith(f"{line}: ") and words in error


def test_a_file_that_is_all_errors_is_cut_short(tmp_path):
    found = errors(tmp_path, "".join(f"key{n}: 1\n" for n in range(1000)))
    assert len(found) == 201 and "stopped after 200 errors" in found[-1]


def test_what_is_not_a_file(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    for name, words in (("fifo", "not a regular"), (".", "not a regular"), ("no", "no such file")):
        with pytest.raises(ConfigError, match=words):
            load_config(str(tmp_path / name))


PIECES = ["", *"[]{}:,-&*!|>'\"#\n\t~%", ": ", "- ", "${", "off", "null", "[]", "{}", "\n  "]


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 30), st.sampled_from(PIECES)), max_size=3)
)
def test_a_damaged_config_loads_or_is_refused_cleanly(tmp_path_factory, edits):
    text = "".join(f"{row.split('#')[0].rstrip()}\n" for row in full_example().splitlines())
    for place, length, piece in edits:
        start = int(place * len(text))
        text = text[:start] + piece + text[start + length :]
    with suppress(ConfigError):
        assert load(tmp_path_factory.getbasetemp(), text.encode(), secrets=False).watch
