"""Writes the batches of a dropped step, so that the user can find the examples in their data."""

from __future__ import annotations

import copy
import itertools
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from .attempt import Attempt

_FOLDER = "_watcher-dropped"
_MOST_NUMBERS = 100_000  # of one tensor; an image is known by its row
_REPEATABLE = ("SeedableRandomSampler", "SequentialSampler")


def write_batches(trainer: Any, attempt: Attempt, step: int, batches: list[Any]) -> str:
    """Writes this rank's file for the step, with one line a batch, and returns its folder."""
    folder = os.path.join(attempt.training.folder, _FOLDER)
    os.makedirs(folder, mode=0o700, exist_ok=True)  # the data may be more private than the run
    path = os.path.join(folder, f"step-{step}-rank-{attempt.ranks.rank}.jsonl")
    with open(path, "w", encoding="utf-8", errors="replace") as file:
        for number, batch in enumerate(batches):
            line: dict[str, Any] = {"step": step, "rows": None, "text": None}
            with suppress(Exception):  # a stream has no rows, and an image no text
                line["rows"] = _rows(trainer, number)
            with suppress(Exception):
                tokenizer = getattr(trainer, "processing_class", None) or trainer.tokenizer
                line["text"] = tokenizer.batch_decode(batch["input_ids"], skip_special_tokens=True)
            print(json.dumps({**line, "batch": _plain(batch)}, ensure_ascii=False), file=file)
    return folder


def _rows(trainer: Any, number: int) -> list[int] | None:
    """Returns the indices in `train_dataset` of the step's batch, by running its sampler again."""
    loader = trainer.callback_handler.train_dataloader
    epoch, position = divmod(round((trainer.state.epoch or 0) * len(loader)) + number, len(loader))
    batches = copy.deepcopy(loader.batch_sampler, {id(loader.dataset): loader.dataset})
    sampler = getattr(batches, "batch_sampler", batches).sampler  # ranks wrap it to take turns
    if type(sampler).__name__ not in _REPEATABLE or trainer.args.ignore_data_skip:
        return None
    sampler.epoch = epoch
    return [int(each) for each in next(itertools.islice(batches, position, None))]


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(each) for each in value]
    if hasattr(value, "numel"):
        return value.tolist() if value.numel() <= _MOST_NUMBERS else f"{tuple(value.shape)} tensor"
    return value if isinstance(value, (int, float, str)) else repr(value)
