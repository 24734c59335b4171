"""Verifies one checkpoint, or the weights in a run's own folder."""

import os
import re
import stat

from watcher.checkpoints.weights import safetensors, torch_zip
from watcher.checkpoints.weights.errors import Flawed, Unverifiable
from watcher.checkpoints.weights.parts import require_parts
from watcher.checkpoints.weights.tensors import Tensor, sample
from watcher.files.content import LFS_POINTER, names_in, read_bytes, status_of
from watcher.files.errors import BadFile, reason_of
from watcher.files.kept import MANIFEST, Listing
from watcher.model.verification import Flaw, Verification

_MODEL = re.compile(r"(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
_MODEL_PART = re.compile(
    r"\.(safetensors|distcp|ckpt)$|model_states\.pt$|model[^/]*\.(bin|pt|pth)$"
)
_TORCH_FILE = re.compile(r"\.(bin|pt|pth|ckpt|distcp)$")
_OTHER_WEIGHTS = re.compile(r"model|weights|adapter|lora|/")
_NEVER_EMPTY = re.compile(r"model|optim|scheduler|rng_state|\.(safetensors|ckpt)$")
_OPTIMIZER = re.compile(r"optim|\.ckpt$")
_DEPTH = 2  # DeepSpeed, FSDP and named adapters use one level of folders
_MAX_FILES = 20_000
_HEAD = 64


def files_of(path: str, *, final: bool = False) -> Listing:
    """Of a checkpoint; for a run's own folder (`final`), of the model alone. Never raises."""
    if os.path.isfile(path):
        status = status_of(path)
        return {"": (status.st_size, status.st_mtime_ns)} if status else {}
    listing: Listing = {}
    pending = [("", 1 if final else _DEPTH)]
    while pending and len(listing) < _MAX_FILES:
        prefix, depth = pending.pop()
        names = names_in(f"{path}/{prefix}")
        for name in filter(_MODEL.fullmatch, names) if final else names:
            if name == MANIFEST or not (status := status_of(f"{path}/{prefix}{name}")):
                continue
            if stat.S_ISREG(status.st_mode):
                listing[prefix + name] = status.st_size, status.st_mtime_ns
            elif stat.S_ISDIR(status.st_mode) and depth > 1:
                pending.append((f"{prefix}{name}/", depth - 1))
    return listing


def verify(path: str, files: Listing) -> Verification:
    """Never raises."""
    if "" in files:  # the checkpoint is one file
        path, name = os.path.split(path)
        files = {name: files[""]}
    if not any(map(_MODEL_PART.search, files)):
        if "optimizer.pt" in files and not any(map(_OTHER_WEIGHTS.search, files)):
            return Verification("bad", "it has an optimizer but no weights", Flaw.MISSING, True)
        return Verification("unverified", "it holds no weights in a known format")
    has_optimizer = any(map(_OPTIMIZER.search, files))
    try:
        doubts = _examine(path, files)
    except Flawed as error:
        return Verification("bad", str(error), error.flaw, has_optimizer)
    except (OSError, BadFile) as error:
        doubts = [reason_of(error)]
    if doubts:
        return Verification("unverified", doubts[0], has_optimizer=has_optimizer or None)
    return Verification("verified", has_optimizer=has_optimizer)


def _examine(folder: str, files: Listing) -> list[str]:
    """Returns why weights could not be read. Raises Flawed, BadFile or OSError."""
    require_parts(folder, files)
    doubts, tensors = [], []
    for name, (size, _) in sorted(files.items()):
        try:
            if name.endswith(".safetensors") or _TORCH_FILE.search(name):
                tensors += _tensors_of(f"{folder}/{name}", size)
        except Unverifiable as error:
            doubts += [str(error)] if _MODEL_PART.search(name) else []
        except OSError as error:
            doubts.append(f"{name}: {reason_of(error)}")
    sample(tensors)
    return doubts


def _tensors_of(path: str, size: int) -> list[Tensor]:
    name, head = os.path.basename(path), read_bytes(path, count=_HEAD)
    if not head and not _NEVER_EMPTY.search(name):
        return []  # a marker, or the part of a rank with nothing to write
    if not head.strip(b"\0"):  # what a full disk or a crash leaves
        raise Flawed(Flaw.DAMAGED, f"{name} {'starts with zeros' if head else 'is empty'}")
    if head.startswith(LFS_POINTER):
        raise Unverifiable(f"{name} is a Git LFS pointer")
    is_model = _MODEL.fullmatch(name)
    if name.endswith(".safetensors"):
        tensors = safetensors.tensors_of(path, size, head)
    elif head.startswith(torch_zip.MAGIC):
        torch_zip.require_end(path, size)
        tensors = torch_zip.tensors_of(path) if is_model else []
    else:
        raise Unverifiable(f"{name} is in an unknown format")
    empty = sum(not tensor.size for tensor in tensors)
    if is_model and empty == len(tensors):
        raise Flawed(Flaw.NO_TENSORS, f"{name} holds no tensors")
    if is_model and empty > len(tensors) / 2:  # ZeRO-3 leaves only the small ones whole
        raise Flawed(Flaw.NO_TENSORS, f"{empty} of the {len(tensors)} tensors in {name} are empty")
    return [] if _OPTIMIZER.search(name) else tensors
