"""Checks that every file of a checkpoint that comes in parts is there."""

import os
import re
from collections import deque
from collections.abc import Collection
from contextlib import suppress

from watcher.checkpoints.weights.tensors import Flawed
from watcher.files import pickles
from watcher.files.content import LFS_POINTER, parse_object, read_bytes
from watcher.files.kept import FileStamps
from watcher.model.verification import Flaw

_LARGEST_INDEX = 4 * 1024**2
_LARGEST_PARSED = 256 * 1024  # of a pickle, which is slow to read
_SHARD = re.compile(r"((?:pytorch_)?model)-\d{5}-of-(\d{5})\.(safetensors|bin)")
_DCP_SHARD = re.compile(rb"__\d+_\d+\.distcp")
_RANK_RNG = re.compile(r"rng_state_\d+\.pth")


def require_parts(folder: str, files: FileStamps) -> None:
    """Raise Flawed if a shard or an index is missing. May also raise OSError."""
    for name in files:
        if name.endswith((".safetensors.index.json", ".bin.index.json")):
            _require_shards(folder, name, files)
    for stem, count, suffix in {m.groups() for name in files if (m := _SHARD.fullmatch(name))}:
        index = f"{stem}.{suffix}.index.json"
        if index not in files and f"{stem}.{suffix}" not in files:  # the index is written last
            shards = {f"{stem}-{n + 1:05}-of-{count}.{suffix}" for n in range(int(count))}
            _require(shards, files)
            _require({index}, files)
    for inner in sorted({os.path.dirname(name) for name in files if name.endswith(".distcp")}):
        _require_dcp(folder, inner, files)


def stripped_by_deepspeed(folder: str, names: Collection[str]) -> str | None:
    """Say what a DeepSpeed checkpoint lacks for a resume. Raises Flawed or OSError.

    Users often delete these files on purpose, since they are most of the size, so only a
    checkpoint that has some and lacks others is flawed.
    """
    if "latest" not in names:
        return None
    tag = os.fsdecode(read_bytes(f"{folder}/latest", count=256)).strip()
    inside = [name for name in names if name.startswith(f"{tag}/")]
    if not inside:
        return f"{tag or 'the folder'}, which DeepSpeed resumes from, is missing"
    if not any(name.endswith("model_states.pt") for name in inside):
        raise Flawed(Flaw.MISSING, f"{tag} has no model_states.pt")
    # With a disk to each node, both kinds of file are there for that node's ranks only.
    saved = sum(name.endswith("optim_states.pt") for name in inside)
    ranks = sum(bool(_RANK_RNG.fullmatch(name)) for name in names)
    if 0 < saved < ranks:
        raise Flawed(Flaw.MISSING, f"{tag} has the optimizer state of {saved} of {ranks} ranks")
    return None if saved else f"{tag} has no optimizer file"


def _require_shards(folder: str, index: str, names: Collection[str]) -> None:
    if index.removesuffix(".index.json") in names:
        return  # left by an earlier, sharded save
    text = read_bytes(f"{folder}/{index}", count=_LARGEST_INDEX)
    weight_map = (parse_object(text) or {}).get("weight_map")
    if isinstance(weight_map, dict):
        inner = os.path.dirname(index)
        shards = {os.path.normpath(os.path.join(inner, str(each))) for each in weight_map.values()}
        is_adapter = any(name.startswith("adapter_model.") for name in names)
        if not (is_adapter and shards.isdisjoint(names)):  # else it is the base model's index
            _require(shards, names)
    elif len(text) < _LARGEST_INDEX and not text.startswith(LFS_POINTER):
        raise Flawed(Flaw.DAMAGED, f"{index} is damaged")


def _require_dcp(folder: str, inner: str, files: FileStamps) -> None:
    """Check a checkpoint of `torch.distributed.checkpoint`, which FSDP uses."""
    metadata = os.path.join(inner, ".metadata")
    if not any(os.path.dirname(name) == inner and name.endswith(".metadata") for name in files):
        _require({metadata}, files)
    if metadata not in files:
        return
    pickle = read_bytes(f"{folder}/{metadata}", count=_LARGEST_INDEX)
    _require({os.path.join(inner, shard.decode()) for shard in _DCP_SHARD.findall(pickle)}, files)
    # The places of the items come last, so a large pickle's are not reached.
    for shard, end in _item_ends(pickle) if len(pickle) <= _LARGEST_PARSED else ():
        name = os.path.join(inner, shard)
        if name in files and files[name][0] < end:
            raise Flawed(Flaw.DAMAGED, f"{name} is cut short")


def _item_ends(pickle: bytes) -> list[tuple[str, int]]:
    """List the shard of each item, and where in it the item ends."""
    ends, latest = [], deque[object](maxlen=6)
    with suppress(ValueError):
        for value in pickles.values(pickle):
            latest.append(value)
            match tuple(latest):
                case "relative_path", str(shard), "offset", int(offset), "length", int(length):
                    ends.append((shard, offset + length))
    return ends


def _require(wanted: set[str], names: Collection[str]) -> None:
    if missing := sorted(wanted.difference(names)):
        more = f" and {len(missing) - 1} more are" if missing[1:] else " is"
        raise Flawed(Flaw.MISSING, f"{missing[0]}{more} missing")
