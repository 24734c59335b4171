"""Turns a run's files into what is new since the last look."""

import os

from msgspec.structs import replace

from watcher.model.observation import Observation, Rewind
from watcher.model.rows import Row
from watcher.sources import extras, relaunch
from watcher.sources.cursor import Cursor, Following
from watcher.sources.describe_run import describe
from watcher.sources.errors import BadFile, reason_of
from watcher.sources.folders.snapshot import RunFiles
from watcher.sources.logs.cursor import LogCursor, Record
from watcher.sources.logs.parser import Parser
from watcher.sources.logs.tailer import Rewritten, logs_of, read_on
from watcher.sources.merge import Merged, merge
from watcher.sources.relaunch import Outdated
from watcher.sources.trainer.saves import CLOSE_SECONDS, Loaded, Save, Saves, key_of

__all__ = ["Cursor", "read_run"]


def read_run(files: RunFiles, cursor: Cursor | None) -> tuple[Observation, Cursor]:
    """Never raises on bad files: the observation's `problem` says what is wrong."""
    reading = _Reading(files, cursor or Cursor())
    try:
        seen = reading.advance() if cursor else reading.start_over()
    except Rewritten:
        seen = reading.start_over()
    reading.cursor.known = list(reading.saves.known.values())
    describe(seen, files, reading.cursor, reading.saves, reading.logs, reading.faults)
    return seen, reading.cursor


class _Reading:
    def __init__(self, files: RunFiles, cursor: Cursor) -> None:
        self.files = files
        self.cursor = replace(cursor, logs=list(map(replace, cursor.logs)), given={**cursor.given})
        self.saves = Saves(files, cursor.known)
        self.logs = {log.name: log for log in logs_of(files)}
        self.faults: dict[str, str] = {}  # log: why it cannot be read

    def advance(self) -> Observation:
        """What was added. Raises Rewritten if anything read before is in doubt."""
        cursor, before = self.cursor, self.cursor.save
        loaded = self._next_save()
        if loaded and before and not relaunch.extends(loaded, before):
            raise Rewritten
        if self.logs.keys() != {following.name for following in cursor.logs}:
            raise Rewritten
        save = loaded.save if loaded else before
        moved = loaded and (loaded.rows or before is None or loaded.save.step > before.step)
        seen = self._with_logs(loaded.rows if loaded and moved else None, save)
        if not relaunch.note_first_loss(cursor, seen):
            raise Rewritten
        cursor.save = save
        self.saves.judge(save, loaded.state if loaded else None, None)
        return seen

    def start_over(self) -> Observation:
        files, earlier = self.files, self.cursor
        cursor = self.cursor = Cursor(first_loss=earlier.first_loss)
        read = None
        if self.logs:
            log = relaunch.leader(list(self.logs.values()))
            names = sorted(self.logs, key=lambda name: (name != log.name, name))
            cursor.logs = [Following(name) for name in names]
            read = self._read_new(cursor.logs[0])
        candidates = [file for file in files.states if files.as_of in (None, file.path)]
        merged = None
        while (loaded := self.saves.newest(candidates, candidates)) and read:
            merged = merge(loaded.rows, read.records, loaded.save.step)
            verdict = relaunch.outdated(loaded.save, read.cursor, log.file.written_at, merged)
            if verdict is not Outdated.SAVE:
                cursor.dismissed = verdict is Outdated.LOG
                break
            candidates.remove(loaded.file)
        cursor.save = loaded.save if loaded else None
        seen = Observation(rewind=Rewind.EVERYTHING, rows=loaded.rows if loaded else [])
        if read and not cursor.dismissed:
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
        if loaded and before and not relaunch.extends(loaded, before):
            still_there = any(key_of(file) == before.key for file in states)
            if still_there and loaded.save.written_at < before.written_at:
                return None  # an old checkpoint was put back
        return loaded

    def _with_logs(self, rows: list[Row] | None, save: Save | None) -> Observation:
        """`rows` is None unless a checkpoint has moved the history on."""
        cursor, before = self.cursor, self.cursor.save
        seen = Observation(rows=rows or [])
        if not cursor.logs:
            return seen
        lead = cursor.logs[0]
        log, since = self.logs[lead.name], lead.tail.step
        if cursor.dismissed:
            overtaken = before and save and before.step < lead.tail.step <= save.step
            newest = relaunch.leader(list(self.logs.values()))
            if log.file.stamp != lead.stamp or newest is not log or overtaken:
                raise Rewritten
            return seen
        read = self._read_new(lead)
        if read and relaunch.changes_the_past(read, cursor):
            raise Rewritten
        if rows is None and not (read and read.cut is not None):
            seen.live_rows = [record.row for record in read.records] if read else []
            self._add_extras(seen, since, None)
            return seen
        if not lead.tail.offset:
            return seen
        read = self._read(lead.name, lead.merged_until, lead.tail.offset)
        if read is None:
            raise Rewritten
        merged = merge(seen.rows, read.records, save.step if save else 0)
        if save and rows is not None:
            logged_at, agreed = log.file.written_at, cursor.agreeing_launch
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
        cursor.has_live_rows, cursor.awaited = False, merged.awaited
        cursor.agreeing_launch = max([cursor.agreeing_launch, *merged.agreeing])
        since = before.step if before else -1
        cursor.given = {name: min(step, since) for name, step in cursor.given.items()}
        for other in cursor.logs[1:]:
            other.tail, other.stamp = other.merged_until, None
        self._add_extras(seen, max(0, since), save.step if save else -1)

    def _add_extras(self, seen: Observation, since: int, saved_step: int | None) -> None:
        """With `saved_step`, the other logs are read anew from where they were last merged."""
        cursor, (lead, *others) = self.cursor, self.cursor.logs
        saved: list[Row] = []
        live: list[Row] = []
        for other in others:
            records = self._due(other, lead, is_anew=saved_step is not None)
            for record in records:
                if saved_step is not None and record.row.step <= saved_step and seen.rows:
                    other.merged_until = record.after
                    saved.append(record.row)
                else:
                    live.append(record.row)
        if others:
            seen.rows = extras.with_extras(seen.rows, saved, cursor.given, since)
            extras.note_given(seen.rows, cursor.given)
            since = max(since, saved_step or 0)
            seen.live_rows = extras.with_extras(seen.live_rows, live, cursor.given, since)
            extras.note_given(seen.live_rows, cursor.given)
        cursor.has_live_rows = cursor.has_live_rows or bool(seen.live_rows)

    def _due(self, other: Following, lead: Following, *, is_anew: bool) -> list[Record]:
        """Move another log on, as far as the leading one has come."""
        before, read = other.tail, self._read_new(other)
        if read is None:
            return []
        records, mirrors = read.records, bool(read.cursor.loss_key)
        logged_at = self.logs[lead.name].file.written_at
        ahead_by = self.logs[other.name].file.written_at - logged_at
        if lead.tail.elapsed is not None and ahead_by < -lead.tail.elapsed - CLOSE_SECONDS:
            # It has been silent since before this launch, which redoes the later steps.
            return [record for record in records if record.row.step <= lead.tail.joined_at]
        taken = extras.due(records, lead.tail, mirrors=mirrors)
        overtook = mirrors and read.cursor.loss_step > lead.tail.step
        went_back = read.cut is not None and before.launch and read.cut < before.step
        if not is_anew and (went_back or (overtook and ahead_by > relaunch.LEFT_BEHIND_SECONDS)):
            raise Rewritten
        if len(taken) < len(records):
            other.tail, other.stamp = taken[-1].after if taken else before, None
        return list(taken)

    def _read_new(self, following: Following) -> Parser | None:
        stamp = self.logs[following.name].file.stamp
        read = None if stamp == following.stamp else self._read(following.name, following.tail)
        if read:
            following.stamp, following.tail = stamp, read.cursor
        return read

    def _read(self, name: str, tail: LogCursor, until: int | None = None) -> Parser | None:
        try:
            return read_on(self.logs[name], tail, until)
        except (BadFile, OSError) as error:
            if os.path.lexists(self.logs[name].file.path):
                self.faults[name] = reason_of(error)
        return None
