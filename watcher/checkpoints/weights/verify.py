"""Verifies one checkpoint, or the weights in a run's own folder.

A file is called bad only for what it is known to need. Whatever is not recognised is unverified.
"""

import os
import re
import stat

from msgspec.structs import replace

from watcher.checkpoints.weights import safetensors, torch_zip
from watcher.checkpoints.weights.parts import require_parts, stripped_by_deepspeed
from watcher.checkpoints.weights.tensors import Flawed, Tensor, Unverifiable, sample
from watcher.files.content import LFS_POINTER, names_in, read_bytes, status_of
from watcher.files.errors import BadFile, reason_of
from watcher.files.kept import MANIFEST, FileStamps
from watcher.frameworks.single_files import contents_of
from watcher.model.verification import Flaw, Verification

# These hold a model's tensors and nothing else.
_MODEL = re.compile(r"(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
# These hold weights, perhaps among other things.
_WEIGHTS = re.compile(
    r"\.(safetensors|distcp|ckpt)$|model_states\.pt$"
    r"|(^|/)((pytorch_|adapter_)?model(_fsdp)?([-_](\d+|of|rank\d+))*|ckpt|checkpoint)\.(bin|pth?)$"
)
_TRAINING_STATE = re.compile(
    r"optim_states\.pt$|(^|/)(optimizer|scheduler|rng_state)(_\d+)?\.(bin|pth?)$"
)
_NOT_WEIGHTS = re.compile(
    _TRAINING_STATE.pattern + r"|^(training_args|scaler|tokenizer)\.|\.(json|jinja|md|txt)$"
)
_TORCH_FILE = re.compile(r"\.(bin|pt|pth|ckpt|distcp)$")
_OPTIMIZER = re.compile(r"optim|\.ckpt$")
_DEPTH = 2  # DeepSpeed, FSDP and named adapters use one level of folders
_MAX_FILES = 20_000
_SAMPLED_RANKS = 4  # a NaN gradient reaches every rank in the same step
_HEAD = 64


def files_of(path: str, *, final: bool = False) -> FileStamps:
    """List a checkpoint's files, or with `final` the model's in a run's folder. Never raises."""
    if os.path.isfile(path):
        status = status_of(path)
        return {"": (status.st_size, status.st_mtime_ns)} if status else {}
    files: FileStamps = {}
    pending = [("", 1 if final else _DEPTH)]
    while pending and len(files) < _MAX_FILES:
        prefix, depth = pending.pop()
        names = names_in(f"{path}/{prefix}")
        for name in filter(_MODEL.fullmatch, names) if final else names:
            is_metadata = name == MANIFEST or name.startswith("._")  # macOS adds the second kind
            if is_metadata or not (status := status_of(f"{path}/{prefix}{name}")):
                continue
            if stat.S_ISREG(status.st_mode):
                files[prefix + name] = status.st_size, status.st_mtime_ns
            elif stat.S_ISDIR(status.st_mode) and depth > 1:
                pending.append((f"{prefix}{name}/", depth - 1))
    return files


def verify(path: str, files: FileStamps, *, expects_weights: bool = False) -> Verification:
    """Judge the checkpoint that has these files. Never raises.

    `expects_weights` says that the run's other checkpoints hold weights, so this one should.
    """
    weights = [name for name in sorted(files) if _WEIGHTS.search(name)]
    if "" in files:  # the checkpoint is one file, whatever it is called
        path, name = os.path.split(path)
        files, weights = {name: files[""]}, [name]
    if not weights:
        if expects_weights and "optimizer.pt" in files and all(map(_NOT_WEIGHTS.search, files)):
            return Verification("bad", "it has an optimizer but no weights", Flaw.MISSING, True)
        return Verification("unverified", "it holds no weights in a known format")
    found = Verification("unverified", has_optimizer=any(map(_OPTIMIZER.search, files)))
    try:
        require_parts(path, files)
        stripped = stripped_by_deepspeed(path, files)
        if weights[0].endswith(".ckpt") and contents_of(f"{path}/{weights[0]}").only_weights:
            stripped = f"{weights[0]} holds only the weights"
        found = replace(found, stripped=stripped is not None)
        _examine(path, files, weights)
    except Flawed as error:
        return replace(found, integrity="bad", reason=str(error), flaw=error.flaw)
    except PermissionError as error:
        reason = f"watcher's user may not read {os.path.basename(error.filename)}"
        return replace(found, reason=reason, forbidden=True)
    except (Unverifiable, OSError, BadFile) as error:
        return replace(found, reason=reason_of(error), has_optimizer=found.has_optimizer or None)
    return replace(found, reason=stripped) if stripped else replace(found, integrity="verified")


def _examine(folder: str, files: FileStamps, weights: list[str]) -> None:
    """Check that the files are whole and the values finite.

    Raises Flawed for any file, and otherwise why the first unread weights could not be read.
    """
    # DeepSpeed resumes from files of its own. Under ZeRO-3, only the optimizer's have the values.
    is_deepspeed = any(name.endswith("model_states.pt") for name in weights)
    of_ranks = [name for name in weights if name.endswith((".distcp", "model_states.pt"))]
    sampled = {*weights} - {*of_ranks}
    sampled.update([name for name in of_ranks if "optim" not in name][:_SAMPLED_RANKS])
    sampled.update([name for name in sorted(files) if name.endswith("optim_states.pt")][:1])
    doubts: list[Exception] = []
    tensors: list[Tensor] = []
    for name, (size, _) in sorted(files.items()):
        if name not in weights and not _TORCH_FILE.search(name):
            continue
        needed = name in weights or bool(_TRAINING_STATE.search(name))
        try:
            found = _tensors_of(f"{folder}/{name}", size, needed=needed, sampled=name in sampled)
        except (Unverifiable, OSError) as error:
            doubts += [error] if name in weights else []
            continue
        if _MODEL.fullmatch(os.path.basename(name)) and not is_deepspeed:
            _require_tensors(name, found)
        tensors += found
    try:
        sample(tensors)
    except Unverifiable as error:
        doubts.append(error)
    if doubts:
        raise doubts[0]


def _tensors_of(path: str, size: int, *, needed: bool, sampled: bool) -> list[Tensor]:
    """Check that a file is whole, and return its tensors if it is to be `sampled`."""
    name, head = os.path.basename(path), read_bytes(path, count=_HEAD)
    is_idle_rank = not head and name.endswith(".distcp")
    if is_idle_rank:
        return []
    if needed and not head.strip(b"\0"):  # what a full disk or a crash leaves
        raise Flawed(Flaw.DAMAGED, f"{name} {'starts with zeros' if head else 'is empty'}")
    if head.startswith(LFS_POINTER):
        raise Unverifiable(f"{name} is a Git LFS pointer")
    if name.endswith(".safetensors"):
        tensors = safetensors.tensors_of(path, size, head)
        return [] if "optim" in name else tensors
    if not head.startswith(torch_zip.MAGIC):
        raise Unverifiable(f"{name} is in an unknown format")
    torch_zip.require_end(path, size)
    if not sampled:
        return []
    return torch_zip.tensors_of(path, size, may_hold_nan=not _MODEL.fullmatch(name))


def _require_tensors(name: str, tensors: list[Tensor]) -> None:
    empty = sum(not tensor.size for tensor in tensors)
    if empty == len(tensors):
        raise Flawed(Flaw.NO_TENSORS, f"{name} holds no tensors")
    if empty > len(tensors) / 2:  # ZeRO-3 leaves only the small ones whole
        raise Flawed(Flaw.NO_TENSORS, f"{empty} of the {len(tensors)} tensors in {name} are empty")
