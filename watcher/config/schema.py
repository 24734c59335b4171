"""The config's JSON Schema, for editors. It takes the same loose forms as the converter."""

from typing import Any

from msgspec import inspect

from watcher.config.convert import EXTENSION_PREFIX, Marks, alternatives, choices
from watcher.config.quantities import SWITCHES, UNITS
from watcher.config.shape import ConfigFile

Schema = dict[str, Any]


def json_schema() -> Schema:
    definitions: dict[str, Schema] = {
        "variable": {"type": "string", "pattern": r"\$\{\w+\}"},
        "off": {"enum": [False, *_spellings([word for word, on in SWITCHES.items() if not on])]},
    }
    _schema(inspect.type_info(ConfigFile), definitions)
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "watcher config",
        **definitions.pop(ConfigFile.__name__),
        "patternProperties": {f"^{EXTENSION_PREFIX}": {"description": "Holds YAML anchors"}},
        "definitions": definitions,
    }


def _schema(kind: inspect.Type, definitions: dict[str, Schema]) -> Schema:
    kinds, marks = alternatives(kind)
    forms = [form for kind in kinds for form in _forms(kind, marks, definitions)]
    if marks.get("off"):
        forms.append(_reference("off"))
    return forms[0] if len(forms) == 1 else {"anyOf": forms}


def _forms(kind: inspect.Type, marks: Marks, definitions: dict[str, Schema]) -> list[Schema]:
    match kind:
        case inspect.NoneType():
            return [{"type": "null"}]
        case inspect.StructType():
            return [_define(kind.cls.__name__, _struct(kind, definitions), definitions)]
        case inspect.VarTupleType():
            item = _schema(kind.item_type, definitions)
            return [{"type": "array", "items": item}, item]
        case inspect.DictType():
            return [
                {"type": "object", "additionalProperties": _schema(kind.value_type, definitions)}
            ]
        case inspect.BoolType():
            switch = _or_variable({"enum": [True, False, *_spellings(list(SWITCHES))]})
            return [_define("switch", switch, definitions)]
        case inspect.LiteralType() | inspect.EnumType():
            words = list(choices(kind))
            off = [_reference("off")] if "off" in words else []
            return [{"enum": _spellings(words)}, *off, _reference("variable")]
        case inspect.IntType() | inspect.FloatType():
            return [_define(marks["unit"], _quantity(kind, marks["unit"]), definitions)]
    # Any single value is read as text, so `[scancel, 1234]` and `listen: 9477` work.
    return [{"type": "string" if marks.get("path") else ["string", "number"]}]


def _struct(kind: inspect.StructType, definitions: dict[str, Schema]) -> Schema:
    properties = {}
    for field in kind.fields:
        assert isinstance(field.type, inspect.Metadata) and field.type.extra_json_schema
        schema = _schema(field.type, definitions)
        forms = schema.get("anyOf", [schema])
        if field.required:
            forms = [form | {"minItems": 1} if "items" in form else form for form in forms]
        elif {"type": "null"} not in forms:
            forms = [*forms, {"type": "null"}]  # a key with nothing after it keeps its default
        properties[field.name] = field.type.extra_json_schema | {"anyOf": forms}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    required = [field.name for field in kind.fields if field.required]
    if required:
        schema["required"] = required
    shorthand = getattr(kind.cls, "shorthand", None)
    if shorthand and set(required) <= {shorthand}:
        return {"anyOf": [schema, properties[shorthand]["anyOf"][0]]}
    return schema


def _quantity(kind: inspect.IntType | inspect.FloatType, unit: str) -> Schema:
    number: Schema = {
        "type": "integer" if isinstance(kind, inspect.IntType) else "number",
        "exclusiveMinimum": 0,
    }
    if kind.le is not None:
        number["maximum"] = kind.le
    return _or_variable(number, {"type": "string", "pattern": f"^({UNITS[unit].pattern})$"})


def _spellings(words: list[str]) -> list[str]:
    return [spell(word) for spell in (str.lower, str.title, str.upper) for word in words]


def _or_variable(*forms: Schema) -> Schema:
    return {"anyOf": [*forms, _reference("variable")]}


def _define(name: str, schema: Schema, definitions: dict[str, Schema]) -> Schema:
    definitions[name] = schema
    return _reference(name)


def _reference(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}
