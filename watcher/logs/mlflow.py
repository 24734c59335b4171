"""MLflow's two local stores. Each holds single points, from which rows are put together again."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from itertools import islice

from watcher.files.run_files import Stamp, stamp_of
from watcher.files.values import whole
from watcher.frameworks.entries import flat_numbers
from watcher.logs import mlflow_stores
from watcher.logs.base import Folders, Head, Log, TrackerFormat
from watcher.logs.cursor import LogCursor
from watcher.logs.figures import place
from watcher.logs.job_config import CONFIG_KEYS, take_config
from watcher.logs.mlflow_stores import RUN_ID, FolderRun, Point
from watcher.logs.parser import Parser, ParserOptions
from watcher.logs.tailer import Rewritten, Tailer
from watcher.model.job import Failure

_ROW_MILLISECONDS = 1000  # points of one step that are further apart were logged separately
_CHUNK_POINTS = 2000
_DATABASE = r"[^/]*ml(?:flow|runs)[^/]*\.(?:db|sqlite3?)"
_FAILURES = {
    "FAILED": Failure("exception", "MLflow marks the run as FAILED"),
    "KILLED": Failure("cancelled", "MLflow marks the run as KILLED"),
}


class PointCursor(LogCursor):
    positions: tuple[tuple[str, int], ...] = ()  # how far each source of points has been read
    has_steps: bool = False  # a point that is logged without a step is stored with step 0


class PointParser(Parser):
    """Gathers the points of one step into a row."""

    cursor_class = PointCursor
    cursor: PointCursor
    guesses_loss = True

    def __init__(self, cursor: LogCursor, options: ParserOptions) -> None:
        super().__init__(cursor, options)
        self.positions = dict(self.cursor.positions)
        self._points: dict[str, Point] = {}  # of the row being gathered
        self._last: Point | None = None

    def take(self, point: Point) -> None:
        last = self._last
        # Trainer logs each row in one call, and its points then share their time.
        longest_gap = 0 if self.cursor.by_trainer else _ROW_MILLISECONDS
        if last and (
            point.step != last.step
            or point.key in self._points
            or point.time - last.time > longest_gap
        ):
            self.end_row()
        self._points[point.key] = self._last = point

    def end_row(self) -> None:
        cursor, points, last = self.cursor, self._points.values(), self._last
        if last is None:
            return
        self._points, self._last = {}, None
        self.positions.update((point.source, point.end) for point in points)
        cursor.positions = tuple(self.positions.items())
        cursor.offset = sum(self.positions.values())
        values = flat_numbers({point.key: point.value for point in points})
        step = whole(last.step)  # SQLite keeps a fraction even in a column of integers
        if not values or step is None:
            return
        cursor.has_steps = cursor.has_steps or step > 0
        if not cursor.has_steps and self.translator.plan(values).loss:
            step = cursor.loss_step + 1
        if row := place(self, values, step, last.time / 1000):
            self.add(row)

    def take_status(self, status: str) -> None:
        """Note how the run ended. FINISHED is no proof: MLflow also writes it after a crash."""
        cursor = self.cursor
        cursor.failure = None if cursor.ended else _FAILURES.get(status)
        if status == "FINISHED" and cursor.by_trainer and cursor.launch and not cursor.ended:
            cursor.failure = Failure("exception", "The script exited before Trainer had finished")


class PointTailer(Tailer):
    parser: PointParser

    def __init__(self, log: Log, cursor: LogCursor) -> None:
        super().__init__(log, cursor)
        self._run = mlflow_stores.run_at(log.file.path)
        self._points: Iterator[Point] | None = None
        self._status = ""
        self._ends: dict[str, int] = {}

    def _verify(self) -> None:
        if self._points is None:
            with closing(self._run):
                # The status comes first, so that no point before an end is missed.
                self._status, self._ends = self._run.status(), self._run.ends()
                take_config(self.parser.cursor, self._run.params(CONFIG_KEYS))
            if any(at > self._ends.get(source, 0) for source, at in self.parser.positions.items()):
                raise Rewritten

    def _read_chunk(self, end: LogCursor | None) -> int:
        parser = self.parser
        if self._points is None:
            until = dict(getattr(end, "positions", ())) if end else self._ends
            self._points = self._run.points(dict(parser.positions), until)
        with closing(self._run):
            chunk = list(islice(self._points, _CHUNK_POINTS))
        for point in chunk:
            parser.take(point)
        self.has_more = len(chunk) == _CHUNK_POINTS
        if not self.has_more:
            parser.end_row()
            parser.take_status(self._status)
        return len(chunk)


class _MlflowFormat(TrackerFormat):
    parser = PointParser
    tailer = PointTailer
    urgent = ()
    unreadable_head = Head(is_log=False, may_become_log=True, is_final=False)

    def stamp(self, path: str) -> Stamp | None:
        return mlflow_stores.run_at(path).stamp()


class FileStoreFormat(_MlflowFormat):
    """A run is a folder with a file for each metric. Its `meta.yaml` stands for the log."""

    names = r"meta\.yaml"

    def own_folders(self, folder: str) -> Collection[str]:
        own = ("metrics", "params", "tags", "artifacts", "inputs", "outputs")
        return own if _is_run_folder(folder) else ()

    def owners(
        self, folder: str, names: Sequence[str], around: Folders
    ) -> Iterator[tuple[str, str]]:
        if _is_run_folder(folder):
            yield from self.tied(folder, os.path.join(folder, names[0]), around)

    def read_head(self, log: Log, known: int) -> Head:
        is_deleted = FolderRun(log.file.path).status() == mlflow_stores.DELETED
        return Head(is_log=False) if is_deleted else super().read_head(log, known)

    def logs_with(self, path: str) -> list[str]:
        found = re.match(rf"(.*/{RUN_ID})/(?:metrics/|meta\.yaml$)", path)
        return [f"{found[1]}/meta.yaml"] if found else []


class DatabaseFormat(_MlflowFormat):
    """A SQLite file holds many runs. Each goes by a path below the file's, `NAME-ID`."""

    names = _DATABASE
    paths = rf".*\.(?:db|sqlite3?)/[^/]*{RUN_ID}"

    def owners(
        self, folder: str, names: Sequence[str], around: Folders
    ) -> Iterator[tuple[str, str]]:
        for name in names:
            for run in around.head(os.path.join(folder, name)).parts:
                yield from self.tied(run, run, around)

    def stamp(self, path: str) -> Stamp | None:
        return super().stamp(path) if re.fullmatch(self.paths, path) else stamp_of(path)

    def read_head(self, log: Log, known: int) -> Head:
        if re.fullmatch(self.paths, log.file.path):
            return super().read_head(log, known)
        parts = tuple(mlflow_stores.runs_in(log.file.path))
        return Head(is_log=False, may_become_log=True, is_final=False, parts=parts)

    def logs_with(self, path: str) -> list[str]:
        is_database = re.fullmatch(_DATABASE, os.path.basename(path))
        return mlflow_stores.runs_in(path) if is_database else []


def _is_run_folder(folder: str) -> bool:
    return bool(re.search(rf"/{RUN_ID}$", folder)) and "/.trash/" not in folder
