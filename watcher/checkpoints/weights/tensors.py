"""Samples tensors for NaN. One NaN gradient spoils every weight in a step or two."""

import math
import re
import struct
from collections.abc import Sequence

from msgspec import Struct

from watcher.checkpoints.weights.errors import Flawed
from watcher.files.content import read_bytes
from watcher.model.verification import Flaw

SAMPLED_BYTES = 2 * 1024**2
SAMPLED_TENSORS = 96  # each costs a round trip on shared storage
# Bytes a value, its `struct` code, and the top bytes that a non-finite one can have.
_FLOATS = {
    "BF16": (2, "f", re.compile(rb"[\x7f\xff]")),
    "F16": (2, "e", re.compile(rb"[\x7c-\x7f\xfc-\xff]")),
    "F32": (4, "f", re.compile(rb"[\x7f\xff]")),
    "F64": (8, "d", re.compile(rb"[\x7f\xff]")),
}


class Tensor(Struct, frozen=True, gc=False):
    path: str
    name: str
    dtype: str  # as safetensors spells it
    offset: int
    size: int


def sample(tensors: Sequence[Tensor]) -> None:
    """Raises Flawed."""
    floats = [each for each in tensors if each.dtype in _FLOATS and each.size]
    if len(floats) > SAMPLED_TENSORS:  # evenly, with the first and the last
        last = len(floats) - 1
        floats = [floats[i * last // (SAMPLED_TENSORS - 1)] for i in range(SAMPLED_TENSORS)]
    budget = SAMPLED_BYTES
    for done, tensor in enumerate(sorted(floats, key=lambda each: each.size)):
        count = min(tensor.size, budget // (len(floats) - done) // 8 * 8)
        budget -= count
        middle = (tensor.size - count) // 16 * 8  # an embedding's first rows are often unused
        values = _suspects(read_bytes(tensor.path, tensor.offset + middle, count), tensor.dtype)
        if any(map(math.isnan, values)):
            raise Flawed(Flaw.NON_FINITE, f"{tensor.name} holds NaN")
        # Masks and quantization observers hold Infinity by design.
        if tensor.name.endswith("weight") and any(map(math.isinf, values)):
            raise Flawed(Flaw.NON_FINITE, f"{tensor.name} holds Infinity")


def _suspects(data: bytes, dtype: str) -> tuple[float, ...]:
    """The values, unless their top bytes show that all are finite."""
    width, code, top = _FLOATS[dtype]
    count = len(data) // width
    if not top.search(data[width - 1 :: width]):
        return ()
    if dtype == "BF16":  # the upper half of a float32
        wide = bytearray(4 * count)
        wide[2::4], wide[3::4] = data[0 : 2 * count : 2], data[1::2]
        data = bytes(wide)
    return struct.unpack_from(f"<{count}{code}", data)
