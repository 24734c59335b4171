"""What `torch.save` writes: a zip of one pickle and a file for each storage."""

import os
import struct
import zipfile
from collections import deque

from watcher.checkpoints.weights.errors import Flawed, Unverifiable
from watcher.checkpoints.weights.tensors import SAMPLED_TENSORS, Tensor
from watcher.files import pickles
from watcher.files.content import read_bytes
from watcher.model.verification import Flaw

MAGIC = b"PK\x03\x04"
_END = b"PK\x05\x06"
_END_BYTES = 22
_LARGEST_PICKLE = 1024**2
_DTYPES = {
    "torch BFloat16Storage": "BF16",
    "torch HalfStorage": "F16",
    "torch FloatStorage": "F32",
    "torch DoubleStorage": "F64",
}


def require_end(path: str, size: int) -> None:
    """The directory comes last, so a file that has it is not cut short."""
    if not read_bytes(path, max(0, size - _END_BYTES), _END_BYTES).startswith(_END):
        raise Flawed(Flaw.DAMAGED, f"{os.path.basename(path)} is cut short")


def tensors_of(path: str) -> list[Tensor]:
    """Some of them, evenly spread. Raises Flawed, Unverifiable or OSError."""
    name = os.path.basename(path)
    try:
        with zipfile.ZipFile(path) as archive:
            members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        if "data.pkl" not in members or any(each.compress_type for each in members.values()):
            raise Unverifiable(f"{name} is in an unknown format")
        pickle = members["data.pkl"]
        if pickle.file_size > _LARGEST_PICKLE:
            raise Unverifiable(f"the index of {name} is too large to read")
        dtypes = _storages(read_bytes(path, _data_offset(path, pickle), pickle.file_size))
        stored = [(members[f"data/{key}"], dtype) for key, dtype in dtypes.items()]
        stored = [each for each in stored if each[0].file_size]
        return [
            Tensor(path, f"a tensor in {name}", dtype, _data_offset(path, each), each.file_size)
            for each, dtype in stored[:: -(len(stored) // SAMPLED_TENSORS + 1)]  # from the last
        ]
    except (zipfile.BadZipFile, ValueError, KeyError, NotImplementedError, struct.error):
        raise Flawed(Flaw.DAMAGED, f"{name} is damaged") from None


def _storages(pickle: bytes) -> dict[str, str]:
    """torch writes each as ("storage", its class, its key, its device, its length)."""
    dtypes, latest = {}, deque[object](maxlen=4)
    for value in pickles.values(pickle):
        if value is pickles.PERSISTENT_ID and len(latest) == 4:
            dtypes[str(latest[1])] = _DTYPES.get(str(latest[0]), "U8")
        latest.append(value)
    return dtypes


def _data_offset(path: str, member: zipfile.ZipInfo) -> int:
    magic, name, extra = struct.unpack("<4s22xHH", read_bytes(path, member.header_offset, 30))
    if magic != MAGIC:
        raise zipfile.BadZipFile
    return int(member.header_offset + 30 + name + extra)
