"""Where the reading of one log stands."""

from msgspec import Struct

from watcher.model.job import Failure
from watcher.model.observation import Process, Schedule
from watcher.model.rows import Row


class LogCursor(Struct, gc=False):
    """All that a log says up to an offset, apart from its rows. Every field is immutable."""

    file: int = 0  # which of the log's files
    offset: int = 0
    last_read: tuple[int, int, bytes] = (0, 0, b"")  # start, length and digest: shows a rewrite
    recent: bytes = b""  # digests of the latest lines, to drop repeats
    clock: str = ""
    loss_key: str = ""
    keys: tuple[str, ...] = ()  # those seen while no loss is known
    step: int = 0
    step_base: int = 0  # added to a step that starts again with each epoch
    epoch: float | None = None  # of the last training row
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
    is_sidecar: bool = False
    # Known only from event files:
    in_new_file: bool = False  # which has yet to show where its launch began
    schedule: Schedule | None = None
    epochs: float | None = None  # that the run is to take
    # Known only from a table's header:
    columns: tuple[str, ...] = ()
    delimiter: str = ","
    decimal_comma: bool = False
    # Known only from the callback:
    process: Process | None = None
    previous_launch: str = ""
    resumed_from: int | None = None
    newer_format: bool = False
    # Lines or records that gave nothing:
    damaged: int = 0
    in_damage: bool = False
    foreign: int = 0


class Record(Struct, gc=False):
    row: Row
    after: LogCursor
