"""Reads what a checkpoint in one file says of itself, without unpickling it."""

import os
import re
from functools import lru_cache

from msgspec import Struct

from watcher.files.content import bytes_or_empty
from watcher.files.run_files import Stamp, stamp_of
from watcher.model.checkpoint_names import STEP

_PICKLE_BYTES = 512 * 1024  # `torch.save` writes its pickle first, and the tensors after it
_NAMED_STEP = re.compile(rf"(?<![a-z])(?:steps?|iter(?:ation)?)[-_=]?{STEP}(?![0-9k])", re.I)
_STEP_KEYS = (b"global_step", b"iter_num", b"iteration", b"iter")
# A pickle's string, its entry in the memo, and an integer of one, two or four bytes.
_KEY_AND_INTEGER = rb"(?s)%s(?:q.|r....)(?:K(.)|M(..)|J(....))"


class Contents(Struct, frozen=True):
    step: int | None
    by_lightning: bool
    only_weights: bool  # it is Lightning's, and lacks what a resume needs


def step_of(path: str) -> int | None:
    """Return the step that a checkpoint's name or its content gives, if either does."""
    named = _NAMED_STEP.search(os.path.basename(path))
    return int(named["step"]) if named else contents_of(path).step


def contents_of(path: str) -> Contents:
    return _read(path, stamp_of(path))


@lru_cache(maxsize=4096)
def _read(path: str, _: Stamp | None) -> Contents:
    head = bytes_or_empty(path, count=_PICKLE_BYTES)
    pickle, next_member, _rest = head[4:].partition(b"PK\x03\x04")
    # Beside an epoch, a plain `step` may count within it.
    keys = _STEP_KEYS if b"epoch" in pickle else (*_STEP_KEYS, b"step")
    found = (re.search(_KEY_AND_INTEGER % re.escape(_pickled(key)), pickle) for key in keys)
    step = next((int.from_bytes(m[m.lastindex or 0], "little") for m in found if m), None)
    by_lightning = b"pytorch-lightning_version" in pickle
    lacks_optimizer = bool(next_member) and b"optimizer_states" not in pickle
    return Contents(step, by_lightning, by_lightning and lacks_optimizer)


def _pickled(text: bytes) -> bytes:
    return b"X" + len(text).to_bytes(4, "little") + text
