"""Whether every file of a checkpoint that comes in parts is there."""

import os
import re
from collections.abc import Collection

from watcher.checkpoints.weights.errors import Flawed
from watcher.files.content import LFS_POINTER, parse_object, read_bytes
from watcher.model.verification import Flaw

_LARGEST_INDEX = 4 * 1024**2
_SHARD = re.compile(r"((?:pytorch_)?model)-\d{5}-of-(\d{5})\.(safetensors|bin)")
_DCP_SHARD = re.compile(rb"__\d+_\d+\.distcp")
_RANK_RNG = re.compile(r"rng_state_\d+\.pth")


def require_parts(folder: str, names: Collection[str]) -> None:
    """`names` are paths within the folder. Raises Flawed or OSError."""
    for name in names:
        if name.endswith((".safetensors.index.json", ".bin.index.json")):
            _require_shards(folder, name, names)
    for stem, count, suffix in {m.groups() for name in names if (m := _SHARD.fullmatch(name))}:
        index = f"{stem}.{suffix}.index.json"
        if index not in names and f"{stem}.{suffix}" not in names:  # the index is written last
            shards = {f"{stem}-{n + 1:05}-of-{count}.{suffix}" for n in range(int(count))}
            _require(shards, names)
            _require({index}, names)
    if "latest" in names:
        _require_deepspeed(folder, names)
    for inner in sorted({os.path.dirname(name) for name in names if name.endswith(".distcp")}):
        _require_dcp(folder, inner, names)


def _require_shards(folder: str, index: str, names: Collection[str]) -> None:
    if index.removesuffix(".index.json") in names:
        return  # left by an earlier, sharded save
    text = read_bytes(f"{folder}/{index}", count=_LARGEST_INDEX)
    weight_map = (parse_object(text) or {}).get("weight_map")
    if isinstance(weight_map, dict):
        inner = os.path.dirname(index)
        _require({os.path.join(inner, each) for each in set(map(str, weight_map.values()))}, names)
    elif len(text) < _LARGEST_INDEX and not text.startswith(LFS_POINTER):
        raise Flawed(Flaw.DAMAGED, f"{index} is damaged")


def _require_deepspeed(folder: str, names: Collection[str]) -> None:
    tag = os.fsdecode(read_bytes(f"{folder}/latest", count=256)).strip()
    inside = [name for name in names if name.startswith(f"{tag}/")]
    if not inside:
        return  # often deleted on purpose, since it is most of the size
    if not any(name.endswith("model_states.pt") for name in inside):
        raise Flawed(Flaw.MISSING, f"{tag} has no model_states.pt")
    # With a disk to each node, both kinds of file are there for that node's ranks only.
    saved = sum(name.endswith("optim_states.pt") for name in inside)
    ranks = sum(bool(_RANK_RNG.fullmatch(name)) for name in names)
    if 0 < saved < ranks:
        raise Flawed(Flaw.MISSING, f"{tag} has the optimizer state of {saved} of {ranks} ranks")


def _require_dcp(folder: str, inner: str, names: Collection[str]) -> None:
    metadata = os.path.join(inner, ".metadata")
    if not any(os.path.dirname(name) == inner and name.endswith(".metadata") for name in names):
        _require({metadata}, names)
    if metadata in names:  # a pickle, so it is only searched
        shards = set(_DCP_SHARD.findall(read_bytes(f"{folder}/{metadata}", count=_LARGEST_INDEX)))
        _require({os.path.join(inner, shard.decode()) for shard in shards}, names)


def _require(wanted: set[str], names: Collection[str]) -> None:
    if missing := sorted(wanted.difference(names)):
        more = f" and {len(missing) - 1} more are" if missing[1:] else " is"
        raise Flawed(Flaw.MISSING, f"{missing[0]}{more} missing")
