"""Samples tensors for NaN. One NaN gradient spoils every weight in a step or two."""

import math
import re
import struct
from collections.abc import Sequence

from msgspec import Struct

from watcher.files.content import read_bytes
from watcher.model.verification import Flaw

SAMPLED_BYTES = 2 * 1024**2
SAMPLED_TENSORS = 96  # each costs a round trip on shared storage
# Bytes a value, its `struct` code, and the top bytes that a non-finite one can have.
_FLOATS = {
    "F8_E4M3": (1, "e", re.compile(rb"[\x7f\xff]")),
    "F8_E5M2": (1, "e", re.compile(rb"[\x7c-\x7f\xfc-\xff]")),
    "BF16": (2, "f", re.compile(rb"[\x7f\xff]")),
    "F16": (2, "e", re.compile(rb"[\x7c-\x7f\xfc-\xff]")),
    "F32": (4, "f", re.compile(rb"[\x7f\xff]")),
    "F64": (8, "d", re.compile(rb"[\x7f\xff]")),
}


class Unverifiable(Exception):
    """Nothing can be said of the file. The text says why."""


class Flawed(Exception):
    """The file cannot be used. The text says why."""

    def __init__(self, flaw: Flaw, reason: str) -> None:
        super().__init__(reason)
        self.flaw = flaw


class Tensor(Struct, frozen=True, gc=False):
    path: str
    name: str
    dtype: str  # as safetensors spells it
    offset: int
    size: int
    # A file that holds more than a model also holds scores, and padding that was never written.
    may_hold_nan: bool = False


def sample(tensors: Sequence[Tensor]) -> None:
    """Read some values of the tensors. Raises Flawed, or Unverifiable if there are none to read."""
    floats = [each for each in tensors if _is_worth_reading(each)]
    if not floats:
        raise Unverifiable("it holds no floating-point values that watcher can read")
    if len(floats) > SAMPLED_TENSORS:  # evenly, with the first and the last
        last = len(floats) - 1
        floats = [floats[i * last // (SAMPLED_TENSORS - 1)] for i in range(SAMPLED_TENSORS)]
    budget = SAMPLED_BYTES
    for done, tensor in enumerate(sorted(floats, key=lambda each: each.size)):
        count = min(tensor.size, budget // (len(floats) - done) // 8 * 8)
        budget -= count
        middle = (tensor.size - count) // 16 * 8  # an embedding's first rows are often unused
        values = _suspects(read_bytes(tensor.path, tensor.offset + middle, count), tensor.dtype)
        if sum(map(math.isnan, values)) > (len(values) / 2 if tensor.may_hold_nan else 0):
            raise Flawed(Flaw.NON_FINITE, f"{tensor.name} holds NaN")
        # Masks and quantization observers hold Infinity by design.
        if tensor.name.endswith("weight") and any(map(math.isinf, values)):
            raise Flawed(Flaw.NON_FINITE, f"{tensor.name} holds Infinity")


def _is_worth_reading(tensor: Tensor) -> bool:
    if tensor.dtype not in _FLOATS:
        return False
    return tensor.size // _FLOATS[tensor.dtype][0] > (1 if tensor.may_hold_nan else 0)


def _suspects(data: bytes, dtype: str) -> tuple[float, ...]:
    """Return the values, or none if their top bytes show that all are finite."""
    width, code, top = _FLOATS[dtype]
    count = len(data) // width
    if not top.search(data[width - 1 :: width]):
        return ()
    if dtype == "F8_E4M3":  # it has no Infinity, and only these two bytes are NaN
        return tuple(math.nan if byte & 0x7F == 0x7F else 0.0 for byte in data)
    if struct.calcsize(code) > width:  # the type is the upper half of a wider one
        wide = bytearray(2 * width * count)
        for byte in range(width):
            wide[width + byte :: 2 * width] = data[byte : width * count : width]
        data = bytes(wide)
    return struct.unpack_from(f"<{count}{code}", data)
