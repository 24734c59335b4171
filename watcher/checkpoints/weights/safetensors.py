"""The safetensors format: a length, a JSON header, then the tensors end to end."""

import os

import msgspec

from watcher.checkpoints.weights.tensors import Flawed, Tensor, Unverifiable
from watcher.files.content import read_bytes
from watcher.model.verification import Flaw

_LARGEST_HEADER = 4 * 1024**2


class _Entry(msgspec.Struct, gc=False):
    dtype: str = ""
    data_offsets: tuple[int, int] = (0, 0)


def tensors_of(path: str, size: int, head: bytes) -> list[Tensor]:
    """List the tensors of a file that starts with `head`.

    Raises Flawed, Unverifiable or OSError.
    """
    name = os.path.basename(path)
    if size <= 8 and head.endswith(b"\0"):
        raise Flawed(Flaw.DAMAGED, f"{name} is cut short within its header")
    if head[8:9] != b"{":
        raise Unverifiable(f"{name} is in an unknown format")
    start = 8 + int.from_bytes(head[:8], "little")
    if start > size:
        raise Flawed(Flaw.DAMAGED, f"{name} is cut short within its header")
    if start > _LARGEST_HEADER:
        raise Unverifiable(f"the header of {name} is too large to read")
    try:
        header = msgspec.json.decode(read_bytes(path, 8, start - 8), type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        entries = {key: msgspec.json.decode(raw, type=_Entry) for key, raw in header.items()}
    except (msgspec.MsgspecError, ValueError, RecursionError):
        raise Flawed(Flaw.DAMAGED, f"the header of {name} is damaged") from None
    spans = [entry.data_offsets for entry in entries.values()]
    if any(not 0 <= first <= end for first, end in spans):
        raise Flawed(Flaw.DAMAGED, f"the header of {name} is damaged")
    expected = start + max((end for _, end in spans), default=0)
    if size != expected:
        state = "is cut short" if size < expected else "is damaged"
        raise Flawed(Flaw.DAMAGED, f"{name} {state}: it has {size:,} bytes, not {expected:,}")
    return [
        # bitsandbytes can store packed 4-bit weights as floats, where any bit pattern is valid.
        Tensor(
            path,
            key,
            "U8" if f"{key}.absmax" in entries else entry.dtype,
            start + first,
            end - first,
        )
        for key, entry in entries.items()
        for first, end in [entry.data_offsets]
    ]
