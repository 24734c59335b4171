"""A YAML file as a bounded tree of untyped text with line numbers.

PyYAML only parses. Its typing (`1e-4` a string, `off` a boolean, `1:30` ninety) is never applied,
and its error texts are never shown whole, since they quote the file.
"""

import json
import os
import re
import stat
from collections.abc import Iterator

import yaml
from msgspec import Struct

from watcher.config.errors import ConfigError, Problem, quoted

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 50_000  # with every alias expanded
_UNCLOSED = "look for a missing colon, quote or closing bracket"
_CHARACTERS_PER_VALUE = 100  # so that a long text, aliased many times, counts too

_PASTED = {  # what comes along from web pages, chats and old editors
    r"^(?:[^#\n]|(?<=\S)#)*\ufffd": "is not UTF-8 text; save the file as UTF-8",
    r"^(?: *|[^#\"'\n]*[:-])\xa0": "a no-break space is not a space in YAML; replace them all",
    r"^```": "a Markdown fence is not YAML; remove the ``` lines",
}

# YAML refuses `[${X}]`, so these braces pass through the parser as private-use characters.
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_DISGUISED = re.compile("\\$\ue000(\\w+)\ue001")


class Scalar(Struct):
    line: int
    text: str
    plain: bool = True  # not in quotes
    folded: bool = False  # YAML joined several plain lines into it


class Sequence(Struct):
    line: int
    items: list["Node"]


class Mapping(Struct):
    line: int
    values: dict[str, "Node"]
    key_lines: dict[str, int]


Node = Scalar | Sequence | Mapping


class _Unusable(Exception):
    def __init__(self, line: int | None, text: str) -> None:
        self.problem = Problem(line, text)


def read_document(path: str) -> tuple[Node, list[Problem]]:
    """Return the tree, and the problems that did not stop the reading. Others raise."""
    builder = _Builder()
    try:
        text = _read_text(path)
        return builder.build(text), builder.problems
    except _Unusable as error:
        fatal = [error.problem]
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        fatal = [Problem(line, "a control character is not allowed in YAML; remove it")]
    except yaml.MarkedYAMLError as error:
        fatal = _syntax_problems(error, text)
    except (ValueError, OverflowError):  # PyYAML's answer to "\UFFFFFFFF"
        fatal = [Problem(builder.line, "a backslash escape is not valid; use single quotes")]
    raise ConfigError(path, builder.problems + fatal)


def _read_text(path: str) -> str:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise _Unusable(None, "is not a regular file; give the path of a YAML file")
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise _Unusable(None, "no such file; check the path, or run `watcher init DIR`") from None
    except OSError as error:
        raise _Unusable(None, f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise _Unusable(1, f"is larger than {MAX_BYTES // 1024} KiB; use globs to shorten it")
    text = re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data), "replace"))
    for pattern, problem in _PASTED.items():
        if found := re.search(pattern, text, re.MULTILINE):
            raise _Unusable(text.count("\n", 0, found.start()) + 1, problem)
    return text


def _syntax_problems(error: yaml.MarkedYAMLError, text: str) -> list[Problem]:
    mark = error.problem_mark
    line = mark.line + 1 if mark else 1
    if mark and text[mark.index : mark.index + 1] == "\t":
        indented = [n for n, row in enumerate(text.split("\n"), 1) if re.match(r" *\t\s*\S", row)]
        return [Problem(n, "YAML allows no tab here; use spaces") for n in {line, *indented}]
    what = re.sub(r"'\w+'|'[^']*\w[^']*'(?!>)", _unless_token_name, error.problem or "")
    fix = "check the indentation, and put quotes around a value that holds any of : , ? * @ % { ["
    if (
        error.context_mark
        and error.context_mark.line + 1 < line
        and "block" not in str(error.context)
    ):
        start = error.context_mark.line + 1  # an unclosed quote or bracket is found much later
        return [Problem(start, f"not valid YAML from here to line {line} ({what}); {_UNCLOSED}")]
    return [Problem(line, f"not valid YAML ({what}); {fix}")]


def _unless_token_name(match: re.Match[str]) -> str:
    return match[0] if re.search(r"<[a-z ]+>|, but got| or ", match[0]) else "other text"


class _Builder:
    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self.line = 1
        self._events: Iterator[yaml.Event] = iter(())
        self._anchors: dict[str, tuple[Node, int]] = {}  # with the values that each expands to
        self._values = 0

    def build(self, text: str) -> Node:
        self._events = yaml.parse(_VARIABLE.sub("$\ue000\\1\ue001", text), yaml.SafeLoader)
        roots = [
            self._node(next(self._events), 0)
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        roots = [root for root in roots if not (isinstance(root, Scalar) and not root.text)]
        if len(roots) > 1:
            raise _Unusable(roots[1].line, "a second YAML document starts; remove the `---`")
        return roots[0] if roots else Mapping(1, {}, {})

    def _node(self, event: yaml.Event, depth: int) -> Node:
        assert isinstance(event, yaml.NodeEvent) and event.start_mark and event.end_mark
        line = self.line = event.start_mark.line + 1
        if depth > MAX_DEPTH:
            raise _Unusable(line, f"nested more than {MAX_DEPTH} levels deep; no setting is")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _Unusable(
                    line, "`*` names no anchor that ends above; if it is text, quote it"
                )
            node, size = self._anchors[event.anchor]
            self._count(size)
            return node
        if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            raise _Unusable(line, "YAML tags (`!`) are not supported; if it is text, quote it")
        before = self._values
        self._count(1)
        if isinstance(event, yaml.ScalarEvent):
            self._count(len(event.value) // _CHARACTERS_PER_VALUE)
            plain = not event.style
            folded = plain and event.end_mark.line > event.start_mark.line
            node = Scalar(line, _DISGUISED.sub(r"${\1}", event.value), plain, folded)
        elif isinstance(event, yaml.MappingStartEvent):
            node = self._mapping(line, self._children(depth), bool(event.flow_style))
        else:
            node = Sequence(line, self._children(depth))
        if event.anchor:
            self._anchors[event.anchor] = node, self._values - before
        return node

    def _children(self, depth: int) -> list[Node]:
        children = []
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            children.append(self._node(event, depth + 1))
        return children

    def _count(self, values: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            text = f"expands to more than {MAX_VALUES:,} values; use fewer entries or aliases"
            raise _Unusable(self.line, text)

    def _mapping(self, line: int, children: list[Node], in_braces: bool) -> Mapping:
        mapping = Mapping(line, {}, {})
        merged: list[Node] = []
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key, Scalar):
                text = "a key must be a plain name; put quotes around a value that holds { or ["
            elif in_braces and isinstance(value, Scalar) and value.plain and not value.text:
                # Often the tail of a password that holds a comma, so it is not repeated.
                text = "an entry in {} has no value; write `key: value`, and quote any comma"
            elif key.text == "<<":
                merged += value.items if isinstance(value, Sequence) else [value]
                continue
            elif first := mapping.key_lines.get(key.text):
                text = f"duplicate key {quoted(key.text, 'here')}, first on line {first}; keep one"
            else:
                mapping.values[key.text], mapping.key_lines[key.text] = value, key.line
                continue
            self.problems.append(Problem(key.line, text))
        for source in merged:
            if not isinstance(source, Mapping):
                raise _Unusable(line, "`<<` merges only mappings; give it an alias of one")
            for name, value in source.values.items():
                mapping.values.setdefault(name, value)
                mapping.key_lines.setdefault(name, source.key_lines[name])
        return mapping
