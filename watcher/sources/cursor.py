"""Where the reading of a run stands. It is stored, so it holds no rows and no paths."""

from msgspec import Struct

from watcher.sources.folders.snapshot import Stamp
from watcher.sources.logs.live_log import LogCursor
from watcher.sources.trainer.saves import Known, Save


class Following(Struct):
    """The live log in use."""

    name: str
    stamp: Stamp
    tail: LogCursor
    merged_until: LogCursor  # lines before this were given as `rows`; those after it as `live_rows`
    has_live_rows: bool = False
    awaited: list[str] = []
    agreeing_launch: int = 0
    dismissed: bool = False  # left by an earlier run


class Cursor(Struct):
    save: Save | None = None
    known: list[Known] = []
    log: Following | None = None
    first_loss: tuple[int, float] | None = None  # tells one run from the next
    has_losses: bool = False  # in the present history; `first_loss` may be of the one before
