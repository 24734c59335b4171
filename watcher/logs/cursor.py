"""Where the reading of one log stands."""

from msgspec import Struct

from watcher.frameworks.catalog import TRAINER
from watcher.model.job import Failure
from watcher.model.rows import Row
from watcher.model.snapshot import Process, SaveSchedule


class LogCursor(Struct, gc=False, tag=True, omit_defaults=True):
    """A place in a log, with all that the log has said of its run up to there, but for its rows.

    A format that must remember more keeps it in a subclass of its own. Every field is immutable,
    so a shallow copy is a whole one.
    """

    # The place:
    file: int = 0  # which of the log's files
    offset: int = 0
    last_read: tuple[int, int, bytes] = (0, 0, b"")  # start, length and digest, to notice a rewrite
    in_new_file: bool = False  # this file has yet to show where its launch began
    damaged: int = 0  # how many lines or records could not be parsed
    foreign: int = 0  # how many could be, and were not of training
    refusal: str | None = None  # why the rest of the log cannot be understood

    # The rows so far:
    clock: str = ""  # the key that tells the time
    loss_key: str = ""
    keys: tuple[str, ...] = ()  # those seen while no loss is known
    step: int = 0
    step_base: int = 0  # added to a step that starts again with each epoch
    epoch: float | None = None  # of the last training row
    loss_step: int = -1
    gap: int = 0  # in steps, between the last two training rows

    # The present launch:
    launch: int = 0  # counts from 1; 0 until a line is understood
    reached: int = 0  # the furthest step of any earlier launch
    joined_at: int = -1  # the last step that this launch kept of the ones before
    resumed_from: int | None = None  # where the log states it
    began_at: float = 0.0
    elapsed: float | None = None  # seconds since it began
    # Only for a writer that holds rows back: the seconds that it shows to have passed with none.
    known_silence: float | None = None
    ended: bool = False
    failure: Failure | None = None
    process: Process | None = None

    # The run:
    max_steps: int | None = None
    epochs: float | None = None  # how many it is to take
    schedule: SaveSchedule | None = None
    framework: str | None = None  # the name of the one that the log shows, if any
    output_dir: str | None = None  # the folder that the job saves to, as the job names it
    marks_end: bool = False  # its writer logs the end of training

    @property
    def by_trainer(self) -> bool:
        """Return whether the log repeats the rows of Trainer's checkpoints."""
        return self.framework == TRAINER.name


class Record(Struct, gc=False):
    """A row, with the cursor from which to read on after it."""

    row: Row
    after: LogCursor
