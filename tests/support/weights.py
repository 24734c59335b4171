"""Writes weights as safetensors and `torch.save` do, without torch."""

import io
import json
import struct
import zipfile

from tests.support.runs import save

_CODES = {"F16": "e", "F32": "f", "F64": "d"}


def safetensors(dtype="F32", **tensors):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in tensors.items():
        packed = struct.pack(f"<{len(values)}{_CODES.get(dtype, 'f')}", *values)
        if dtype == "BF16":
            packed = b"".join(packed[at + 2 : at + 4] for at in range(0, len(packed), 4))
        span = [len(data), len(data) + len(packed)]
        header[name] = {"dtype": dtype, "shape": [len(values)], "data_offsets": span}
        data += packed
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def torch_file(*tensors, before=b""):
    """Only the opcodes that name each storage, after those given as `before`."""
    buffer, storage = io.BytesIO(), b"(Vstorage\nctorch\nFloatStorage\nV%d\nVcpu\nI%d\ntQ"
    storages = (storage % (key, len(values)) for key, values in enumerate(tensors))
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), before + b"".join(storages) + b".")
        for key, values in enumerate(tensors):
            packed = struct.pack(f"<{len(values)}f", *values)
            archive.writestr(zipfile.ZipInfo(f"archive/data/{key}"), packed)
    return buffer.getvalue()


def weights(value):
    return safetensors(weight=[value] * 64)


def save_with(run, step, files=None, **options):
    """A checkpoint with real weights, whole by the time that its state file shows."""
    staged = run.parent.parent / f"staged-{run.name}"
    folder = save(staged, step, **options).parent
    (folder / "model.safetensors").unlink()
    for name, content in (files or {"model.safetensors": weights(step)}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    run.mkdir(parents=True, exist_ok=True)
    return folder.rename(run / folder.name)
