"""Reads on in all of a run's logs, and adds what the others know to the leading one's rows."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from watcher.files.content import status_of
from watcher.files.errors import BadFile, reason_of
from watcher.files.run_files import RunFiles
from watcher.frameworks.catalog import named
from watcher.frameworks.trainer.saves import CLOSE_SECONDS
from watcher.history import current_files, extras
from watcher.history.cursor import Cursor, Following, RowBatch
from watcher.logs import grouping
from watcher.logs.base import Log
from watcher.logs.cursor import LogCursor, Record
from watcher.logs.formats import format_of
from watcher.logs.parser import Launch, Parser, ParserOptions
from watcher.logs.tailer import Rewritten, Tailer
from watcher.model.rows import Row


class RunLogs:
    """The logs of one run, during one read."""

    def __init__(self, files: RunFiles, *, at_rest: bool) -> None:
        self._files = grouping.named(files)
        self._options = ParserOptions(
            files.keys,
            beside_trainer=bool(files.states),
            marks_rows=bool(files.states) or len(files.logs) > 1,
            at_rest=at_rest,
        )
        self.by_name: dict[str, Log] = {}  # the leading one first
        self.launches: dict[str, tuple[Launch, ...]] = {}  # by log, once they have been surveyed
        self.faults: dict[str, str] = {}  # log: why it cannot be read
        self.has_more = False  # the leading log was left at the end of a portion
        self.look_again_in: float | None = None

    @property
    def lead(self) -> Log:
        return next(iter(self.by_name.values()))

    def follow(self, followed: Sequence[Following]) -> None:
        """Take up the logs of a cursor. Raises Rewritten if the run now has others."""
        names = {name for each in followed for name in each.names}
        if not names <= self._files.keys():
            raise Rewritten
        # A fallback log is left out while the leading one has a loss.
        others = [format_of(self._files[name].path) for name in self._files.keys() - names]
        has_loss = any(lead.tail.loss_key or lead.tail.process for lead in followed[:1])
        logs = [grouping.log_of(each.names, self._files, self._options) for each in followed]
        if any(not (each.is_fallback and has_loss) for each in others):
            raise Rewritten
        self.by_name = {log.name: log for log in logs}

    def choose(self) -> list[Following]:
        """Group the files anew, with the leading log first."""
        self.by_name = {}
        for log in grouping.group(self._files, self._options):
            options = replace(log.options, launches=self.launches.get(log.name, ()))
            self.by_name[log.name] = replace(log, options=options)
        return [Following(log.names) for log in self.by_name.values()]

    def read_lead(self, lead: Following) -> Parser | None:
        """Read one portion of what is new in the leading log, if anything is."""
        tailer = next(self.portions(lead), None)
        self.has_more = tailer is not None and tailer.has_more
        return tailer.parser if tailer else None

    def portions(self, following: Following) -> Iterator[Tailer]:
        """Read on a portion at a time. After each, move `following` on and yield the tailer."""
        log = self.by_name[following.name]
        tailer = log.open(following.tail) if log.file.stamp != following.stamp else None
        if tailer and _is_being_rewritten(log, following.tail):
            self.look_again_in = CLOSE_SECONDS
            return
        while tailer and tailer.has_more:
            with self._noting_faults(log):
                tailer.read_portion()
            if log.name in self.faults:
                return
            following.tail = replace(tailer.parser.cursor)
            following.stamp = None if tailer.has_more else log.file.stamp
            yield tailer

    def read_again(self, following: Following) -> list[Record]:
        """Return again all the records that were given as live rows."""
        log = self.by_name[following.name]
        tailer = log.open(following.merged_until)
        with self._noting_faults(log):
            tailer.read_until(following.tail)
            return tailer.parser.records
        raise Rewritten

    def survey(self) -> None:
        """Find every log's launches."""
        for name, log in self.by_name.items():
            for tailer in self.portions(Following(log.names)):
                tailer.parser.records.clear()
                self.launches[name] = tuple(tailer.parser.launches)

    def add_extras(self, batch: RowBatch, cursor: Cursor, saved_step: int | None) -> None:
        """Add the other logs' figures to the batch.

        With `saved_step`, those logs are read anew from where they were last merged.
        """
        since, others = cursor.given_step, cursor.logs[1:]
        for rows in (batch.rows, batch.live_rows):
            cursor.given_step = rows[-1].step if rows else cursor.given_step
        if not others:
            return
        lead = cursor.logs[0].tail
        reached = replace(lead, step=cursor.given_step) if self.has_more else lead
        saved: list[Row] = []
        live: list[Row] = []
        for other in others:
            for record in self._due(other, reached, is_anew=saved_step is not None):
                if named(lead.framework).logs_everything:
                    continue
                if saved_step is not None and record.row.step <= saved_step and batch.rows:
                    other.merged_until = record.after
                    saved.append(record.row)
                else:
                    live.append(record.row)
        batch.rows = extras.with_extras(batch.rows, saved, cursor.given, since)
        since = max(since, saved_step or 0)
        batch.live_rows = extras.with_extras(batch.live_rows, live, cursor.given, since)

    def _due(self, other: Following, lead: LogCursor, *, is_anew: bool) -> Sequence[Record]:
        """Move another log on, as far as the leading one has come."""
        before, read = other.tail, None
        for tailer in self.portions(other):
            read = tailer.parser
            if self.has_more and read.records and read.records[-1].row.step > lead.step:
                break
        if read is None:
            return []
        records, mirrors = read.records, bool(read.cursor.loss_key)
        ahead_by = self.by_name[other.name].file.written_at - self.lead.file.written_at
        if not self.has_more and current_files.predates(
            lead, ahead_by
        ):  # which redoes the later steps
            return [record for record in records if record.row.step <= lead.joined_at]
        if not is_anew and current_files.takes_over(before, read, lead, ahead_by):
            raise Rewritten
        taken = extras.due(records, lead, waits=mirrors or self.has_more)
        if len(taken) < len(records):
            kept = replace(before, loss_key=read.cursor.loss_key)
            other.tail, other.stamp = taken[-1].after if taken else kept, None
        return taken

    @contextmanager
    def _noting_faults(self, log: Log) -> Iterator[None]:
        self.faults.pop(log.name, None)
        try:
            yield
        except (BadFile, OSError) as error:
            # A file that is gone is no fault: the next look will not list it.
            gone = not all(os.path.lexists(file.path) for file in log.files)
            self.faults[log.name] = "" if gone else reason_of(error)


def _is_being_rewritten(log: Log, tail: LogCursor) -> bool:
    """Return whether the log is half written anew, which would look like a resume."""
    status = status_of(log.file.path) if log.format.is_rewritten else None
    is_fresh = status is not None and abs(time.time() - status.st_mtime) < CLOSE_SECONDS
    return bool(status and is_fresh and status.st_size < tail.offset)
