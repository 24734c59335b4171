"""Turns YAML nodes into the types that are expected of them, and collects every problem."""

import os
import re
from typing import Any, TypeVar

from msgspec import Struct, inspect

from watcher.config.document import Mapping, Node, Scalar, Sequence
from watcher.config.errors import ConfigError, Problem, closest, is_harmless, quoted, suggestion
from watcher.config.quantities import SWITCHES, UNITS
from watcher.model.secret import Secret

Where = tuple[str | int, ...]  # keys and list positions, from the top of the file
Marks = dict[str, Any]  # the `extra` of a type's `Meta`
S = TypeVar("S", bound=Struct)

MAX_PROBLEMS = 200
EXTENSION_PREFIX = "x-"  # top-level keys that only hold anchors, as in Compose files
_VARIABLE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_][A-Za-z0-9_]*)\})?")
_UNSET = object()  # no usable value: the default applies


class Converter:
    """Converts one file. A bad value becomes a default or a blank, so that checks go on."""

    def __init__(self, file: str, problems: list[Problem], *, secrets: bool) -> None:
        self._file = file
        self.problems = problems
        self.secrets = secrets
        self.nodes: dict[Where, Node] = {}  # everything that the file gives
        self.path_variables: set[str] = set()
        self.other_variables: set[str] = set()
        self._failed: set[Where] = set()

    def convert(self, node: Node, cls: type[S]) -> S:
        kind = inspect.type_info(cls)
        value = self._value(node, kind, ())
        result: S = _blank(kind) if value is _UNSET else value
        return result

    def report(self, where: Where, text: str) -> None:
        """Note a problem with a value, unless it only follows from one already noted."""
        if not any(where[:length] in self._failed for length in range(len(where) + 1)):
            self._note(self.line(where), where, text)
            self._failed.add(where)

    def has_failed(self, where: Where) -> bool:
        return any(failed[: len(where)] == where for failed in self._failed)

    def line(self, where: Where) -> int:
        while where not in self.nodes:
            where = where[:-1]
        return self.nodes[where].line

    def typed(self, where: Where) -> str:
        """Return a value as it stands in the file, before variables are filled in."""
        node = self.nodes.get(where)
        return node.text if isinstance(node, Scalar) else ""

    def _note(self, line: int, where: Where, text: str) -> None:
        label = ".".join(key for key in where if isinstance(key, str) and is_harmless(key))
        self.problems.append(Problem(line, f"{label}: {text}" if label else text))
        if len(self.problems) >= MAX_PROBLEMS:
            last = Problem(line, f"stopped after {MAX_PROBLEMS} errors; is this a watcher config?")
            raise ConfigError(self._file, [*self.problems[:MAX_PROBLEMS], last])

    def _fail(self, where: Where, text: str) -> object:
        self.report(where, text)
        return _UNSET

    def _value(self, node: Node, kind: inspect.Type, where: Where) -> Any:
        self.nodes[where] = node
        kinds, marks = alternatives(kind)
        optional = any(isinstance(kind, inspect.NoneType) for kind in kinds)
        kind = _choose(node, kinds)
        if _is_null(node, where):
            if optional:
                return None
            del self.nodes[where]
            return _UNSET
        if marks.get("off") and isinstance(node, Scalar) and _switch(node.text) is False:
            return () if isinstance(kind, inspect.VarTupleType) else None
        match kind, node:
            case inspect.VarTupleType(), _:
                return self._list(node, kind.item_type, where)
            case inspect.StructType(), _:
                return self._struct(node, kind, where)
            case inspect.DictType(), Mapping():
                return {
                    key: self._item(value, kind.value_type, (*where, key))
                    for key, value in node.values.items()
                }
            case inspect.DictType(), _:
                return self._fail(where, "expected `name: value` pairs, such as {eval_wer: min}")
            case _, Scalar():
                return self._scalar(node, kind, marks, where)
        return self._fail(where, "expected a single value; quote text that holds `: `, { or [")

    def _item(self, node: Node, kind: inspect.Type, where: Where) -> Any:
        value = self._value(node, kind, where)
        if value is not _UNSET:
            return value
        self.nodes[where] = node
        self.report(where, "an entry is empty; fill it in or remove it")
        return _blank(kind)

    def _list(self, node: Node, kind: inspect.Type, where: Where) -> tuple[Any, ...]:
        items = node.items if isinstance(node, Sequence) else [node]
        return tuple(self._item(item, kind, (*where, index)) for index, item in enumerate(items))

    def _struct(self, node: Node, kind: inspect.StructType, where: Where) -> Any:
        fields = {field.name: field for field in kind.fields}
        example = getattr(kind.cls, "example", None)
        hint = f"as in `{example}`" if example else f"with the keys {', '.join(fields)}"
        if isinstance(node, Scalar) and (key := getattr(kind.cls, "shorthand", None)):
            if key == "enabled" and _switch(node.text) is None and "${" not in node.text:
                return self._fail(where, f"write on, off, or `key: value` pairs {hint}")
            node = Mapping(node.line, {key: node}, {key: node.line})
        if not isinstance(node, Mapping):
            return self._fail(where, f"expected `key: value` pairs, {hint}")
        values = {}
        for key, child in node.values.items():
            if key in fields:
                values[key] = self._value(child, fields[key].type, (*where, key))
            elif where or not key.startswith(EXTENSION_PREFIX):
                self._unknown_key(key, node, fields, where)
        for name, field in fields.items():
            if field.required and values.get(name, _UNSET) in (_UNSET, (), None):
                if not self.has_failed((*where, name)):
                    self._note(node.line, where, f"`{name}` is missing or empty; give it, {hint}")
                    self._failed.add((*where, name))
                values[name] = _blank(field.type)
        return kind.cls(**{name: value for name, value in values.items() if value is not _UNSET})

    def _unknown_key(
        self, key: str, node: Mapping, fields: dict[str, inspect.Field], where: Where
    ) -> None:
        meant = closest(key, fields)
        if meant and meant not in node.values:
            self._failed.add((*where, meant))  # it is misspelt, not also missing
        beside_secret = "url" in fields or "token" in fields
        name = "here" if beside_secret and not meant else quoted(key, "here")
        owners = [f"`{owner}`" for owner, field in fields.items() if key in _keys(field.type)]
        fix = f"indent it under {' or '.join(owners)}" if owners else suggestion(key, fields)
        self._note(node.key_lines[key], where, f"unknown key {name}; {fix}")

    def _scalar(self, node: Scalar, kind: inspect.Type, marks: Marks, where: Where) -> Any:
        is_secret = isinstance(kind, inspect.CustomType)
        if node.folded and (is_secret or marks.get("path")):
            return self._fail(where, "runs over several lines; start each list entry with `- `")
        if node.plain and node.text.startswith(("\u201c", "\u201d", "\u2018", "\u2019")):
            return self._fail(where, 'curly quotes are not quotes in YAML; use straight ones (")')
        text = self._expand(node.text, marks, is_secret, where)
        if text is None:
            return Secret("") if is_secret else "" if marks.get("daemon_only") else _UNSET
        if marks.get("daemon_only"):
            return text
        text = text.strip()
        if not text:
            return self._fail(where, "is empty; fill it in or remove it")
        if is_secret:
            return Secret(text)
        if isinstance(kind, inspect.StrType):
            return text
        value, fix = _parse(text, kind, marks)
        if value is None:
            return self._fail(where, f"{quoted(node.text, 'this value')} is not valid; {fix}")
        return value

    def _expand(self, text: str, marks: Marks, is_secret: bool, where: Where) -> str | None:
        names = [match[1] for match in _VARIABLE.finditer(text) if match[0] != "$${"]
        if None in names:
            self.report(where, "write a variable as ${NAME}, or $${ for a literal ${")
            return None
        (self.path_variables if marks.get("path") else self.other_variables).update(names)
        # An empty one would quietly turn `${SCRATCH}/runs` into `/runs`.
        if unset := [f"${{{name}}}" for name in dict.fromkeys(names) if not os.environ.get(name)]:
            if self.secrets or not (is_secret or marks.get("daemon_only")):
                fix = "export it, or set it in the service's environment file"
                self.report(where, f"not set, or empty: {', '.join(unset)}; {fix}")
            return None
        text = _VARIABLE.sub(lambda match: os.environ[match[1]] if match[1] else "${", text)
        if re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):
            self.report(where, "a backslash escape is not a usable character; use single quotes")
            return None
        return text


def alternatives(kind: inspect.Type) -> tuple[list[inspect.Type], Marks]:
    """Return the plain types that an annotation allows, and all its marks."""
    if isinstance(kind, inspect.Metadata):
        kinds, marks = alternatives(kind.type)
        return kinds, marks | (kind.extra or {})
    if isinstance(kind, inspect.UnionType):
        members = [alternatives(member) for member in kind.types]
        return (
            [kind for kinds, _ in members for kind in kinds],
            {key: value for _, marks in members for key, value in marks.items()},
        )
    return [kind], {}


def choices(kind: inspect.LiteralType | inspect.EnumType) -> dict[str, object]:
    values = kind.values if isinstance(kind, inspect.LiteralType) else kind.cls
    return {str(value): value for value in values}


def _keys(kind: inspect.Type) -> list[str]:
    structs = [each for each in alternatives(kind)[0] if isinstance(each, inspect.StructType)]
    return [field.name for struct in structs for field in struct.fields]


def _choose(node: Node, kinds: list[inspect.Type]) -> inspect.Type:
    match kinds, node:
        case [inspect.BoolType() as switch, _], Scalar() if _switch(node.text) is not None:
            return switch
        case [inspect.DictType(value_type=inspect.StructType() as entry) as named, _], Mapping():
            if not any(field.name in node.values for field in entry.fields):  # else one entry
                return named
    return [kind for kind in kinds if not isinstance(kind, inspect.NoneType)][-1]


def _parse(text: str, kind: inspect.Type, marks: Marks) -> tuple[object, str]:
    """Return the value, or `None`, and what to write instead."""
    if isinstance(kind, inspect.BoolType):
        return _switch(text), "write on or off"
    if isinstance(kind, inspect.LiteralType | inspect.EnumType):
        known = choices(kind)
        return known.get("off" if _switch(text) is False else text.lower()), suggestion(text, known)
    assert isinstance(kind, inspect.IntType | inspect.FloatType)
    unit = UNITS[marks["unit"]]
    value = unit.parse(text) if len(text) < 100 else None
    fits = value is not None and value > 0 and (kind.le is None or value <= kind.le)
    return value if fits else None, f"write {unit.expected}{', or off' if marks.get('off') else ''}"


def _switch(text: str) -> bool | None:
    return SWITCHES.get(text.lower())


def _is_null(node: Node, where: Where) -> bool:
    if not (isinstance(node, Scalar) and node.plain):
        return False
    if node.text == "~":  # as a watched path, it is the home folder
        return [key for key in where if isinstance(key, str)] not in (["watch"], ["watch", "path"])
    return node.text.lower() in ("", "null")


def _blank(kind: inspect.Type) -> Any:
    kind = alternatives(kind)[0][0]
    if isinstance(kind, inspect.StructType):
        return kind.cls(**{f.name: _blank(f.type) for f in kind.fields if f.required})
    return () if isinstance(kind, inspect.VarTupleType) else ""
