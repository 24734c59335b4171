"""What a look inside a checkpoint found."""

from enum import Enum
from typing import Literal

from msgspec import Struct

# `verified`: it is whole, and a sample of its values was finite.
Integrity = Literal["verified", "unverified", "bad"]


class Flaw(Enum):
    NON_FINITE = "non-finite"
    NO_TENSORS = "no tensors"
    DAMAGED = "damaged"
    MISSING = "missing"


class Verification(Struct, frozen=True):
    integrity: Integrity
    reason: str = ""  # why it is not verified; names the file
    flaw: Flaw | None = None
    has_optimizer: bool | None = None  # unknown for a copy of the logs alone
    files: int = 0  # a digest of their names, sizes and times
    arriving: bool = False  # bad for now, but files may still be on their way
    forbidden: bool = False  # watcher's user may not read the weights
    stripped: bool = False  # files that a resume needs are absent, perhaps on purpose
