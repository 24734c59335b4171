"""JSON that every parser accepts: non-finite numbers become strings."""

import json
import math

import msgspec

from watcher.model.text import number


def dumps(value: object) -> str:
    return json.dumps(_finite(msgspec.to_builtins(value, enc_hook=str)))


def _finite(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return number(value)
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value
