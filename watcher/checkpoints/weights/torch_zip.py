"""What `torch.save` writes: a zip of one pickle and a file for each storage."""

import io
import os
import struct
import zipfile
from collections import deque

from watcher.checkpoints.weights.tensors import SAMPLED_TENSORS, Flawed, Tensor, Unverifiable
from watcher.files import pickles
from watcher.files.content import read_bytes
from watcher.model.verification import Flaw

MAGIC = b"PK\x03\x04"
_END = b"PK\x05\x06"
_END_BYTES = 22
_LARGEST_PICKLE = 1024**2
_SAMPLED_ZIPS = 24
_DTYPES = {
    "torch BFloat16Storage": "BF16",
    "torch HalfStorage": "F16",
    "torch FloatStorage": "F32",
    "torch DoubleStorage": "F64",
}
# Newer types have an untyped storage, and are named after it.
_LATER_DTYPES = {"torch float8_e4m3fn": "F8_E4M3", "torch float8_e5m2": "F8_E5M2"}


class _Start(io.FileIO):
    """A file that seems to end early, since `zipfile` reads the zip at a file's end."""

    def __init__(self, path: str, size: int) -> None:
        super().__init__(path)
        self._size = size

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if whence == os.SEEK_END:
            return super().seek(self._size + offset)
        return super().seek(offset, whence)

    def read(self, size: int | None = -1, /) -> bytes:
        left = max(0, self._size - self.tell())
        return super().read(left if size is None or size < 0 else min(size, left))


def require_end(path: str, size: int) -> None:
    """Raise Flawed if the file is cut short, which shows in a missing directory at its end."""
    if not _ends_at(path, size):
        raise Flawed(Flaw.DAMAGED, f"{os.path.basename(path)} is cut short")


def tensors_of(path: str, size: int, *, may_hold_nan: bool) -> list[Tensor]:
    """Return some of the file's tensors, evenly spread. Raises Flawed, Unverifiable or OSError.

    A shard of a distributed checkpoint is many zips end to end. The last ones are read.
    """
    tensors: list[Tensor] = []
    for _ in range(_SAMPLED_ZIPS):
        size, found = _last_zip(path, size, may_hold_nan)
        tensors += found
        if not _ends_at(path, size):
            break
    return tensors


def _ends_at(path: str, size: int) -> bool:
    return size > _END_BYTES and read_bytes(path, size - _END_BYTES, len(_END)) == _END


def _last_zip(path: str, end: int, may_hold_nan: bool) -> tuple[int, list[Tensor]]:
    """Return where the zip that ends here begins, and some of its tensors."""
    name = os.path.basename(path)
    try:
        with _Start(path, end) as file, zipfile.ZipFile(file) as archive:
            members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        if "data.pkl" not in members or any(each.compress_type for each in members.values()):
            raise Unverifiable(f"{name} is in an unknown format")
        pickle = members["data.pkl"]
        if pickle.file_size > _LARGEST_PICKLE:
            raise Unverifiable(f"the index of {name} is too large to read")
        dtypes = _storages(read_bytes(path, _data_offset(path, pickle), pickle.file_size))
        stored = [(members[f"data/{key}"], dtype) for key, dtype in dtypes.items()]
        stored = [each for each in stored if each[0].file_size]
        label = f"a tensor in {name}"
        return min(each.header_offset for each in members.values()), [
            Tensor(path, label, dtype, _data_offset(path, each), each.file_size, may_hold_nan)
            for each, dtype in stored[:: -(len(stored) // SAMPLED_TENSORS + 1)]  # from the last
        ]
    except (zipfile.BadZipFile, ValueError, KeyError, NotImplementedError, struct.error):
        raise Flawed(Flaw.DAMAGED, f"{name} is damaged") from None


def _storages(pickle: bytes) -> dict[str, str]:
    """Return the type of each storage, by its key.

    torch writes a storage as ("storage", its class, its key, its device, its length).
    """
    dtypes, latest, key = {}, deque[object](maxlen=4), None
    for value in pickles.values(pickle):
        if value is pickles.PERSISTENT_ID and len(latest) == 4:
            key = str(latest[1])
            dtypes[key] = _DTYPES.get(str(latest[0]), "U8")
        elif key and isinstance(value, str) and value in _LATER_DTYPES and dtypes[key] == "U8":
            dtypes[key], key = _LATER_DTYPES[value], None
        latest.append(value)
    return dtypes


def _data_offset(path: str, member: zipfile.ZipInfo) -> int:
    magic, name, extra = struct.unpack("<4s22xHH", read_bytes(path, member.header_offset, 30))
    if magic != MAGIC:
        raise zipfile.BadZipFile
    return int(member.header_offset + 30 + name + extra)
