"""Where the reading of one log stands."""

from msgspec import Struct

from watcher.model.job import Failure
from watcher.model.observation import Process
from watcher.model.rows import Row


class LogCursor(Struct, gc=False):
    """All that a log says up to an offset, apart from its rows. Every field is immutable."""

    offset: int = 0
    last_read: tuple[int, bytes] = (0, b"")  # length and digest of what ends at the offset
    recent: bytes = b""  # digests of the latest lines, to drop repeats
    clock: str = ""
    loss_key: str = ""
    step: int = 0
    loss_step: int = -1
    gap: int = 0  # between the last two training rows
    figures: bytes = b""  # digest of the last line's step and losses
    max_steps: int | None = None
    reached: int = 0  # the furthest step of any earlier launch
    launch: int = 0  # counts from 1; 0 until a line is understood
    joined_at: int = -1  # the last step that this launch kept of the ones before
    elapsed: float | None = None  # since this launch began
    row_elapsed: float = 0.0
    began_at: float = 0.0
    ended: bool = False
    failure: Failure | None = None  # of this launch
    by_trainer: bool = False  # it repeats the rows of Trainer's checkpoints
    # Known only from the callback:
    process: Process | None = None
    previous_launch: str = ""
    resumed_from: int | None = None
    newer_format: bool = False
    # Lines that gave nothing:
    damaged: int = 0
    foreign: int = 0


class Record(Struct, gc=False):
    row: Row
    after: LogCursor
