"""Turns a run's checkpoints and logs into one history of rows, reading only what is new."""

import random
from contextlib import suppress
from typing import Protocol

from msgspec.structs import replace

from watcher.files.run_files import RunFiles
from watcher.frameworks.trainer.saves import Loaded, Save, Saves, key_of
from watcher.history import current_files
from watcher.history.current_files import Outdated
from watcher.history.cursor import Cursor, RowBatch
from watcher.history.describe_run import describe
from watcher.history.merge import Merged, merge
from watcher.history.run_logs import RunLogs
from watcher.logs.tailer import PORTION_BYTES, Rewritten
from watcher.model.rows import Row
from watcher.model.snapshot import Revision, Snapshot

_DICE = random.Random()  # of its own, since anything may seed the shared one


class RowSink(Protocol):
    """Takes a history in batches, so that a log of any length needs little memory."""

    def add(self, batch: RowBatch, max_steps: int | None) -> None: ...

    def clear(self) -> None:
        """Forget every row, because the history comes again from its start."""


def read_rows(
    files: RunFiles, cursor: Cursor | None, sink: RowSink, *, at_rest: bool = False
) -> tuple[Snapshot, Cursor]:
    """Give the sink the rows after the cursor. Returns how the run stands, and the next cursor."""
    reading = _Reading(files, cursor or Cursor(), sink, at_rest=at_rest)
    batch = None
    if cursor:
        with suppress(Rewritten):
            batch = reading.advance()
    starts_again = batch is None
    if batch is None:
        batch = reading.read_all()
    snapshot = Snapshot(look_again_in=0.0 if reading.was_overtaken else None)
    reading.cursor.known = list(reading.saves.known.values())
    describe(snapshot, files, reading.cursor, reading.saves, reading.logs)
    reading.give(batch, snapshot.max_steps)
    before = cursor.revision if cursor else Revision(cache=1 + _DICE.getrandbits(62))
    snapshot.revision = reading.cursor.revision = Revision(
        before.cache,
        before.additions + reading.gave_rows,
        before.rewrites + starts_again,
        before.runs + reading.is_new_run,
    )
    return snapshot, reading.cursor


class _Reading:
    def __init__(self, files: RunFiles, cursor: Cursor, sink: RowSink, *, at_rest: bool) -> None:
        self.files = files
        self.cursor = replace(cursor, logs=list(map(replace, cursor.logs)), given={**cursor.given})
        self.saves = Saves(files, cursor.known)
        self.logs = RunLogs(files, at_rest=at_rest)
        self.gave_rows = self.is_new_run = False
        self.was_overtaken = False  # the files were rewritten while they were being read
        self._sink = sink
        self._first_loss = cursor.first_loss

    def give(self, batch: RowBatch, max_steps: int | None) -> None:
        self.gave_rows = self.gave_rows or bool(batch.rows or batch.live_rows)
        self._sink.add(batch, max_steps)

    def advance(self) -> RowBatch:
        """Return what was added. Raises Rewritten if anything read before is in doubt."""
        cursor, before = self.cursor, self.cursor.save
        self.logs.follow(cursor.logs)
        loaded = self._next_save()
        if loaded and before and not current_files.extends(loaded, before):
            raise Rewritten
        save = loaded.save if loaded else before
        moved = loaded and (loaded.rows or before is None or loaded.save.step > before.step)
        batch = self._with_logs(loaded.rows if loaded and moved else None, save)
        if not current_files.note_first_loss(cursor, batch):
            raise Rewritten
        cursor.save = save
        self.saves.judge(save, loaded.state if loaded else None, None)
        if self.logs.has_more and (loaded or not cursor.has_losses):
            raise Rewritten  # only a read from the start can merge so much
        return self._read_on(batch)

    def read_all(self) -> RowBatch:
        """Read the history from its start. Returns the last batch, and gives the sink the others.

        A long log's later lines may undo its first. Then its launches are found beforehand.
        """
        with suppress(Rewritten):
            return self._read_on(self._start_over(whole=False))
        with suppress(Rewritten):
            self.logs.survey()
            return self._read_on(self._start_over(whole=False))
        self.logs.launches.clear()
        with suppress(Rewritten):
            return self._start_over(whole=True)
        self.cursor, self.was_overtaken = Cursor(first_loss=self._first_loss), True
        return RowBatch()

    def _read_on(self, batch: RowBatch) -> RowBatch:
        """Give the sink this batch and the rest of the log, but for a last batch."""
        while self.logs.has_more:
            save, tail = self.cursor.save, self.cursor.logs[0].tail
            self.give(batch, tail.max_steps or (save.max_steps if save else None))
            batch = self._with_logs(None, self.cursor.save, only_adding=True)
            if not self.cursor.has_losses:
                self.is_new_run = current_files.is_new_run(self.cursor, batch)
        return batch

    def _start_over(self, *, whole: bool) -> RowBatch:
        """Read the checkpoint, and the logs as far as the first stretch that passes it."""
        self._sink.clear()
        self.gave_rows = self.is_new_run = False
        files, logs = self.files, self.logs
        cursor = self.cursor = Cursor(logs=logs.choose(), first_loss=self._first_loss)
        candidates = [file for file in files.states if files.as_of in (None, file.path)]
        loaded, read, merged = self.saves.newest(candidates, candidates), None, None
        logs.has_more = False
        for tailer in logs.portions(cursor.logs[0]) if cursor.logs else ():
            read, logs.has_more = tailer.parser, tailer.has_more
            passed = not loaded or (read.records and read.records[-1].row.step > loaded.save.step)
            if not logs.has_more or (passed and read.cursor.launch and not whole):
                break
        while loaded and read:
            merged = merge(loaded.rows, read.records, loaded.save.step)
            verdict = current_files.outdated(
                loaded.save, read.cursor, logs.lead.file.written_at, merged
            )
            if verdict is not Outdated.SAVE:
                cursor.logs_outdated = verdict is Outdated.LOG
                break
            candidates.remove(loaded.file)
            loaded = self.saves.newest(candidates, candidates)
        cursor.save = loaded.save if loaded else None
        batch = RowBatch(loaded.rows if loaded else [])
        if cursor.logs_outdated:
            for other in cursor.logs[1:]:
                other.stamp = logs.by_name[other.name].file.stamp
        elif read:
            merged = merged if loaded and merged else merge([], read.records, 0)
            self._adopt(merged, batch, cursor.save, None)
        self.is_new_run = current_files.is_new_run(cursor, batch)
        self.saves.forget_verdicts()
        history = batch.rows + batch.live_rows if batch.live_rows else batch.rows
        self.saves.judge(cursor.save, loaded.state if loaded else None, history)
        return batch

    def _next_save(self) -> Loaded | None:
        before, states, known = self.cursor.save, self.files.states, self.saves.known
        unseen = self.saves.unseen(before)
        if self.files.as_of:
            return self.saves.newest([f for f in unseen if f.path == self.files.as_of], [], before)
        rivals = [f for f in states if key_of(f) not in known or known[key_of(f)].belongs]
        loaded = self.saves.newest(unseen, rivals, before)
        if loaded and before and current_files.is_put_back(loaded, before, states):
            return None
        return loaded

    def _with_logs(
        self, rows: list[Row] | None, save: Save | None, *, only_adding: bool = False
    ) -> RowBatch:
        """Add the logs' news to `rows`, which is None unless a checkpoint has moved on."""
        cursor, before, logs = self.cursor, self.cursor.save, self.logs
        batch = RowBatch(rows or [])
        if not cursor.logs:
            return batch
        lead = cursor.logs[0]
        read = logs.read_lead(lead)
        if cursor.logs_outdated:
            if current_files.logs_are_back(cursor, read, logs.by_name, save):
                raise Rewritten
            return batch
        if read and current_files.changes_the_past(read, cursor):
            raise Rewritten
        if rows is None and not (read and read.cut is not None):
            batch.live_rows = [record.row for record in read.records] if read else []
            logs.add_extras(batch, cursor, None)
            cursor.has_live_rows = cursor.has_live_rows or bool(batch.live_rows)
            return batch
        if only_adding or (
            rows is None and lead.tail.offset - lead.merged_until.offset > PORTION_BYTES
        ):
            raise Rewritten
        merged = merge(
            batch.rows, logs.read_again(lead) if lead.tail.launch else [], save.step if save else 0
        )
        if save and rows is not None:
            logged_at, agreed = logs.lead.file.written_at, cursor.agreeing_launch
            if merged.conflicting or current_files.outdated(
                save, lead.tail, logged_at, merged, agreed
            ):
                raise Rewritten
        if save and before and save.step == before.step:
            merged.awaited = sorted({*merged.awaited, *cursor.awaited})
        batch.replaces_live_rows = cursor.has_live_rows
        self._adopt(merged, batch, save, before)
        return batch

    def _adopt(
        self, merged: Merged, batch: RowBatch, save: Save | None, before: Save | None
    ) -> None:
        """Give the merged rows in place of all live rows so far."""
        cursor, lead = self.cursor, self.cursor.logs[0]
        batch.rows, batch.live_rows = merged.rows, merged.live_rows
        lead.merged_until = merged.merged_until or lead.merged_until
        cursor.awaited = merged.awaited
        cursor.agreeing_launch = max([cursor.agreeing_launch, *merged.agreeing])
        since = before.step if before else -1
        cursor.given = {name: min(step, since) for name, step in cursor.given.items()}
        cursor.given_step = max(0, since)
        for other in cursor.logs[1:]:
            other.tail, other.stamp = other.merged_until, None
        self.logs.add_extras(batch, cursor, save.step if save else -1)
        cursor.has_live_rows = bool(batch.live_rows)
