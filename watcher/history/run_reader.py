"""Turns a run's files into what is new since the last look."""

from collections.abc import Generator, Iterator
from contextlib import suppress

from msgspec.structs import replace

from watcher.files.run_files import RunFiles
from watcher.frameworks.trainer.saves import Loaded, Save, Saves, key_of
from watcher.history import relaunch
from watcher.history.cursor import Cursor
from watcher.history.describe_run import describe
from watcher.history.merge import Merged, merge
from watcher.history.relaunch import Outdated
from watcher.history.run_logs import RunLogs
from watcher.logs.tailer import PORTION_BYTES, Rewritten
from watcher.model.observation import Observation, Rewind
from watcher.model.rows import Row

__all__ = ["Cursor", "read_in_portions", "read_run"]

# Yields the partial observations, and returns the last.
_Portions = Generator[tuple[Observation, Cursor], None, Observation]


def read_in_portions(
    files: RunFiles, cursor: Cursor | None, *, at_rest: bool = False
) -> Iterator[tuple[Observation, Cursor]]:
    """Never raises on bad files: the last observation's `problem` says what is wrong.

    Those before it are `partial`, and their cursor is not to be kept. Each takes a bounded time.
    `at_rest` says that no later read will come.
    """
    reading = _Reading(files, cursor or Cursor(), at_rest=at_rest)
    seen = None
    if cursor:
        with suppress(Rewritten):
            seen = reading.advance()
    if seen is None or reading.logs.has_more:
        seen = yield from reading.read_all()
    seen.after_portions = reading.gave_portions
    reading.cursor.known = list(reading.saves.known.values())
    describe(seen, files, reading.cursor, reading.saves, reading.logs)
    yield seen, reading.cursor


def read_run(
    files: RunFiles, cursor: Cursor | None, *, at_rest: bool = False
) -> tuple[Observation, Cursor]:
    """The portions as one observation, for a caller that has room for all the rows."""
    rows: list[Row] = []
    live_rows: list[Row] = []
    for seen, moved_on in read_in_portions(files, cursor, at_rest=at_rest):
        if seen.partial and seen.rewind is Rewind.EVERYTHING:
            rows, live_rows = [], []
        rows += seen.rows
        live_rows += seen.live_rows
        cursor = moved_on
    return replace(seen, rows=rows, live_rows=live_rows, after_portions=False), cursor or Cursor()


class _Reading:
    def __init__(self, files: RunFiles, cursor: Cursor, *, at_rest: bool) -> None:
        self.files = files
        self.cursor = replace(cursor, logs=list(map(replace, cursor.logs)), given={**cursor.given})
        self.saves = Saves(files, cursor.known)
        self.logs = RunLogs(files, at_rest=at_rest)
        self.gave_portions = False
        self._first_loss = cursor.first_loss

    def advance(self) -> Observation:
        """What was added. Raises Rewritten if anything read before is in doubt."""
        cursor, before = self.cursor, self.cursor.save
        self.logs.follow(cursor.logs)
        loaded = self._next_save()
        if loaded and before and not relaunch.extends(loaded, before):
            raise Rewritten
        save = loaded.save if loaded else before
        moved = loaded and (loaded.rows or before is None or loaded.save.step > before.step)
        seen = self._with_logs(loaded.rows if loaded and moved else None, save)
        if not relaunch.note_first_loss(cursor, seen):
            raise Rewritten
        cursor.save = save
        self.saves.judge(save, loaded.state if loaded else None, None)
        return seen

    def read_all(self) -> _Portions:
        """A long log's later portions may undo its first. Then its launches are found first."""
        with suppress(Rewritten):
            return (yield from self._from_the_start())
        yield self._portion()
        with suppress(Rewritten):
            for _ in self.logs.survey():
                yield self._portion()
            return (yield from self._from_the_start())
        yield self._portion()
        self.logs.launches.clear()
        with suppress(Rewritten):
            return (yield from self._start_over(whole=True))
        # It was rewritten once more while it was being read.
        self.cursor = Cursor(first_loss=self._first_loss)
        return Observation(rewind=Rewind.EVERYTHING, look_again_in=0.0)

    def _portion(self, seen: Observation | None = None) -> tuple[Observation, Cursor]:
        """Without `seen`, it takes back all the portions before it."""
        self.gave_portions = True
        return replace(seen or Observation(rewind=Rewind.EVERYTHING), partial=True), self.cursor

    def _from_the_start(self) -> _Portions:
        seen = yield from self._start_over(whole=False)
        new_run = seen.new_run
        while self.logs.has_more:
            save, tail = self.cursor.save, self.cursor.logs[0].tail
            max_steps = tail.max_steps or (save.max_steps if save else None)
            yield self._portion(replace(seen, new_run=False, max_steps=max_steps))
            seen = self._with_logs(None, self.cursor.save, only_adding=True)
            if not self.cursor.has_losses:
                new_run = relaunch.is_new_run(self.cursor, seen)
        return replace(seen, rewind=Rewind.EVERYTHING, new_run=new_run)

    def _start_over(self, *, whole: bool) -> _Portions:
        """The checkpoint, with the logs as far as the first portion that passes it."""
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
            yield self._portion()
        while loaded and read:
            merged = merge(loaded.rows, read.records, loaded.save.step)
            verdict = relaunch.outdated(loaded.save, read.cursor, logs.lead.file.written_at, merged)
            if verdict is not Outdated.SAVE:
                cursor.dismissed = verdict is Outdated.LOG
                break
            candidates.remove(loaded.file)
            loaded = self.saves.newest(candidates, candidates)
        cursor.save = loaded.save if loaded else None
        seen = Observation(rewind=Rewind.EVERYTHING, rows=loaded.rows if loaded else [])
        if cursor.dismissed:
            for other in cursor.logs[1:]:
                other.stamp = logs.by_name[other.name].file.stamp
        elif read:
            merged = merged if loaded and merged else merge([], read.records, 0)
            self._adopt(merged, seen, cursor.save, None)
        seen.new_run = relaunch.is_new_run(cursor, seen)
        self.saves.forget_verdicts()
        history = seen.rows + seen.live_rows if seen.live_rows else seen.rows
        self.saves.judge(cursor.save, loaded.state if loaded else None, history)
        return seen

    def _next_save(self) -> Loaded | None:
        before, states, known = self.cursor.save, self.files.states, self.saves.known
        unseen = self.saves.unseen(before)
        if self.files.as_of:
            return self.saves.newest([f for f in unseen if f.path == self.files.as_of], [], before)
        rivals = [f for f in states if key_of(f) not in known or known[key_of(f)].belongs]
        loaded = self.saves.newest(unseen, rivals, before)
        if loaded and before and relaunch.is_put_back(loaded, before, states):
            return None
        return loaded

    def _with_logs(
        self, rows: list[Row] | None, save: Save | None, *, only_adding: bool = False
    ) -> Observation:
        """`rows` is None unless a checkpoint has moved the history on."""
        cursor, before, logs = self.cursor, self.cursor.save, self.logs
        seen = Observation(rows=rows or [])
        if not cursor.logs:
            return seen
        lead = cursor.logs[0]
        read = logs.read_lead(lead)
        if cursor.dismissed:
            if relaunch.returns(cursor, read, logs.by_name, save):
                raise Rewritten
            return seen
        if read and relaunch.changes_the_past(read, cursor):
            raise Rewritten
        if rows is None and not (read and read.cut is not None):
            seen.live_rows = [record.row for record in read.records] if read else []
            logs.add_extras(seen, cursor, None)
            cursor.has_live_rows = cursor.has_live_rows or bool(seen.live_rows)
            return seen
        if only_adding or (
            rows is None and lead.tail.offset - lead.merged_until.offset > PORTION_BYTES
        ):
            raise Rewritten
        merged = merge(
            seen.rows, logs.read_again(lead) if lead.tail.launch else [], save.step if save else 0
        )
        if save and rows is not None:
            logged_at, agreed = logs.lead.file.written_at, cursor.agreeing_launch
            if merged.conflicting or relaunch.outdated(save, lead.tail, logged_at, merged, agreed):
                raise Rewritten
        if save and before and save.step == before.step:
            merged.awaited = sorted({*merged.awaited, *cursor.awaited})
        seen.rewind = Rewind.LIVE_ROWS if cursor.has_live_rows else Rewind.NOTHING
        self._adopt(merged, seen, save, before)
        return seen

    def _adopt(
        self, merged: Merged, seen: Observation, save: Save | None, before: Save | None
    ) -> None:
        """Give the merged rows in place of all live rows so far."""
        cursor, lead = self.cursor, self.cursor.logs[0]
        seen.rows, seen.live_rows = merged.rows, merged.live_rows
        lead.merged_until = merged.merged_until or lead.merged_until
        cursor.awaited = merged.awaited
        cursor.agreeing_launch = max([cursor.agreeing_launch, *merged.agreeing])
        since = before.step if before else -1
        cursor.given = {name: min(step, since) for name, step in cursor.given.items()}
        cursor.given_step = max(0, since)
        for other in cursor.logs[1:]:
            other.tail, other.stamp = other.merged_until, None
        self.logs.add_extras(seen, cursor, save.step if save else -1)
        cursor.has_live_rows = bool(seen.live_rows)
