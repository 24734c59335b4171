"""Where the reading of a run stands, and the rows that one stretch of reading gives."""

from msgspec import Struct, field

from watcher.files.run_files import Stamp
from watcher.frameworks.trainer.saves import Known, Save
from watcher.logs.cursor import LogCursor
from watcher.logs.formats import AnyCursor
from watcher.model.rows import Row
from watcher.model.snapshot import Revision


class RowBatch(Struct):
    """Rows that follow those given before.

    A run's history is all its `rows`, then all its `live_rows`. Live rows come from a log that is
    ahead of the newest checkpoint. When a checkpoint catches up they are taken back, and come
    again as `rows` with the fields of both.
    """

    rows: list[Row] = []
    live_rows: list[Row] = []
    replaces_live_rows: bool = False


class Following(Struct):
    """Where the reading of one of the run's logs stands."""

    names: tuple[str, ...]  # of its files
    stamp: Stamp | None = None  # of the last file, once it has been read to its end
    tail: AnyCursor = field(default_factory=LogCursor)
    # Lines before this were given as `rows`; those after it as `live_rows`.
    merged_until: AnyCursor = field(default_factory=LogCursor)

    @property
    def name(self) -> str:
        return self.names[-1]


class Cursor(Struct, forbid_unknown_fields=True):
    """Where the reading of a run stands. It is cached, so it holds no rows and no paths."""

    revision: Revision = Revision()
    save: Save | None = None
    known: list[Known] = []
    logs: list[Following] = []  # the first leads: it says how the run stands
    logs_outdated: bool = False  # the logs were left by an earlier run
    has_live_rows: bool = False
    awaited: list[str] = []  # kinds of row at the checkpoint's step that the log has yet to show
    agreeing_launch: int = 0
    given: dict[str, int] = {}  # with several logs: the last step at which each key was given
    given_step: int = 0  # of the last row that was given
    first_loss: tuple[int, float] | None = None  # tells one run from the next
    has_losses: bool = False  # in the present history; `first_loss` may be of the one before
