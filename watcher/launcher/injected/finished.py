"""Notes how a training ended, so that a relaunch gets past it without training it again."""

from __future__ import annotations

import json
import os
import random
import shutil
from typing import Any

from .identity import digest
from .link import Link
from .records import Training

_NOTE, _WEIGHTS, _STATE = "ending.json", "weights.safetensors", "trainer_state.json"
_LARGEST_COPY = 2 * 1024**3  # a container may be evicted for what it writes to its own disk
_SHARE_OF_FREE_SPACE = 0.25


def is_usable(folder: str) -> bool:
    """Returns whether the weights that `save` noted are still on disk, as they were."""
    try:
        note = _read(os.path.join(folder, _NOTE))
        return not note["checkpoint"] or _stamp(note["checkpoint"]) == note["stamp"]
    except (OSError, ValueError):
        return False


def folder_for(link: Link, training: Training) -> str:
    """Makes the folder for one training's ending. Each rank comes to the same."""
    os.makedirs(link.weights_folder, mode=0o700, exist_ok=True)
    if os.lstat(link.weights_folder).st_uid != os.getuid():
        raise PermissionError(f"{link.weights_folder} belongs to another user")
    folder = os.path.join(
        link.weights_folder, digest([link.number, training.folder, training.place])
    )
    os.makedirs(folder, exist_ok=True)
    return folder


def save(folder: str, trainer: Any, result: Any) -> bool:
    """Copies the weights if they are small, and else notes the checkpoint that holds them.

    Returns false if it can do neither.
    """
    from safetensors.torch import save_file

    room = min(_LARGEST_COPY, _SHARE_OF_FREE_SPACE * shutil.disk_usage(folder).free)
    tensors, checkpoint = _tensors(trainer.model), None
    if _size(tensors) > room:  # the frozen weights are loaded again by the script
        frozen = {name for name, each in trainer.model.named_parameters() if not each.requires_grad}
        tensors = {name: each for name, each in tensors.items() if name not in frozen}
    if _size(tensors) <= room:
        copies = {name: each.to("cpu", copy=True).contiguous() for name, each in tensors.items()}
        save_file(copies, os.path.join(folder, _WEIGHTS))
    elif not (checkpoint := _final_checkpoint(trainer)):
        return False
    trainer.state.save_to_json(os.path.join(folder, _STATE))
    stamp = _stamp(checkpoint) if checkpoint else None
    _write(
        os.path.join(folder, _NOTE), {"checkpoint": checkpoint, "stamp": stamp, "result": result}
    )
    return True


def save_random_state(folder: str, rank: int) -> None:
    """Notes this rank's generators, from which the script's next stage goes on."""
    import numpy
    import torch

    state = {
        "python": random.getstate(),
        "numpy": numpy.random.get_state(),
        "cpu": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }
    _write(os.path.join(folder, f"random-{rank}.json"), state)


def restore(folder: str, trainer: Any, rank: int) -> Any:
    """Leaves the Trainer and the generators as `train()` left them, and returns what it did."""
    import numpy
    import torch
    from safetensors import safe_open
    from transformers.trainer_utils import TrainOutput

    note = _read(os.path.join(folder, _NOTE))
    if note["checkpoint"]:
        trainer._load_from_checkpoint(note["checkpoint"])
    else:
        tensors = _tensors(trainer.model)
        with safe_open(os.path.join(folder, _WEIGHTS), "pt") as file:
            for name in file.keys():  # noqa: SIM118 - it is no dict
                tensors[name].copy_(file.get_tensor(name))
    trainer.state = type(trainer.state).load_from_json(os.path.join(folder, _STATE))
    trainer.state.is_world_process_zero = trainer.is_world_process_zero()
    trainer.state.is_local_process_zero = trainer.is_local_process_zero()
    state = _read(os.path.join(folder, f"random-{rank}.json"))
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    numpy.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(torch.tensor(state["cpu"], dtype=torch.uint8))
    if state["cuda"]:
        torch.cuda.set_rng_state(torch.tensor(state["cuda"], dtype=torch.uint8))
    return TrainOutput(*note["result"])


def _tensors(model: Any) -> dict[str, Any]:
    """Returns the weights and saved buffers, each tied one once."""
    saved = model.state_dict().keys()
    buffers = [(name, each) for name, each in model.named_buffers() if name in saved]
    return {name: each.detach() for name, each in [*model.named_parameters(), *buffers]}


def _size(tensors: dict[str, Any]) -> int:
    return sum(each.numel() * each.element_size() for each in tensors.values())


def _final_checkpoint(trainer: Any) -> str | None:
    args, state = trainer.args, trainer.state
    best = state.best_model_checkpoint if args.load_best_model_at_end else None
    path = os.path.realpath(best or f"{args.output_dir}/checkpoint-{state.global_step}")
    return path if os.path.exists(os.path.join(path, _STATE)) else None


def _stamp(checkpoint: str) -> int:
    """Returns a mark that changes if a later stage saves under the same name."""
    return os.stat(os.path.join(checkpoint, _STATE)).st_mtime_ns


def _read(path: str) -> Any:
    with open(path, encoding="ascii") as file:
        return json.load(file)


def _write(path: str, value: Any) -> None:
    with open(path, "w", encoding="ascii") as file:
        json.dump(value, file, default=lambda array: array.tolist())
