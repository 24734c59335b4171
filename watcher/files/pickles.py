"""Reads the plain values in a pickle as a list of opcodes. Nothing is built, so nothing runs."""

import pickletools
from collections.abc import Iterator

PERSISTENT_ID = object()  # follows the values that describe one of torch's storages
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "BINPERSID": PERSISTENT_ID}
_IGNORED = ("PROTO", "FRAME")


def values(data: bytes) -> Iterator[object]:
    """Yield a pickle's strings, numbers and class names, in order. Raises ValueError on damage."""
    memo: dict[object, object] = {}
    top: object = None
    for opcode, argument, _ in pickletools.genops(data):
        name = opcode.name
        if name.endswith("PUT") or name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = top
        elif name.endswith("GET"):
            yield (top := memo.get(argument))
        elif name in _CONSTANTS:
            yield (top := _CONSTANTS[name])
        elif argument is not None and name not in _IGNORED:
            yield (top := argument)
        elif name not in ("TUPLE1", "REDUCE"):  # an enum member stands for its value
            top = None
