"""How much room a run has for its next checkpoints."""

from msgspec import Struct


class Disk(Struct, frozen=True):
    mount: str  # the same for every run on one filesystem
    free: int  # bytes that an ordinary user can still write
    checkpoint_bytes: int
