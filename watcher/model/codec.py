"""The stored form of any model value."""

import json
from typing import TypeVar

import msgspec

T = TypeVar("T")

_JSON_MARK = b"\xc1"  # the one byte that MessagePack never uses


def pack(value: object) -> bytes:
    try:
        return msgspec.msgpack.encode(value)
    except (UnicodeEncodeError, OverflowError):  # an undecodable file name, or a huge integer
        return _JSON_MARK + json.dumps(msgspec.to_builtins(value, str_keys=True)).encode()


def unpack(data: bytes, kind: type[T]) -> T:
    """Decode what `pack` gave. Raises ValueError if the bytes are not of that kind."""
    try:
        if data.startswith(_JSON_MARK):
            return msgspec.convert(json.loads(data[1:]), kind, str_keys=True)
        return msgspec.msgpack.decode(data, type=kind)
    except msgspec.MsgspecError as error:
        raise ValueError(str(error)) from error
