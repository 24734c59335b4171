"""Turns a run's files into what is new since the last look."""

import os

from msgspec.structs import replace

from watcher.model.observation import CALLBACK_LOG, Observation, Rewind
from watcher.model.rows import Row
from watcher.model.text import printable
from watcher.sources.cursor import Cursor, Following
from watcher.sources.describe_run import describe
from watcher.sources.errors import BadFile, reason_of
from watcher.sources.folders.snapshot import File, RunFiles
from watcher.sources.logs.live_log import LogCursor, Rewritten, Scan
from watcher.sources.merge import Merged, Outdated, kind, merge, outdated
from watcher.sources.trainer.saves import Loaded, Save, Saves, key_of, same_loss

__all__ = ["Cursor", "read_run"]

_CALLBACK_LEAD_SECONDS = 60.0  # a sidecar that is newer by more is from a launch without it


def read_run(files: RunFiles, cursor: Cursor | None) -> tuple[Observation, Cursor]:
    """Never raises on bad files: the observation's `problem` says what is wrong."""
    reading = _Reading(files, cursor or Cursor())
    seen = (reading.advance() if cursor else None) or reading.start_over()
    reading.cursor.known = list(reading.saves.known.values())
    describe(seen, files, reading.cursor, reading.saves, reading.log, reading.log_fault)
    return seen, reading.cursor


class _Reading:
    def __init__(self, files: RunFiles, cursor: Cursor) -> None:
        self.files = files
        self.cursor = replace(cursor, log=cursor.log and replace(cursor.log))
        self.saves = Saves(files, cursor.known)
        self.log = max(files.logs, key=_freshness, default=None)
        self.log_fault: str | None = None

    def advance(self) -> Observation | None:
        """What was added, or None if anything read before is in doubt."""
        cursor, before = self.cursor, self.cursor.save
        loaded = self._next_save()
        if loaded and before and not (loaded.continues and loaded.save.step >= before.step):
            return None
        save = loaded.save if loaded else before
        moved = loaded and (loaded.rows or before is None or loaded.save.step > before.step)
        try:
            seen = self._with_log(loaded.rows if loaded and moved else None, save)
        except Rewritten:
            return None
        if seen is None:
            return None
        if first := _first_loss(seen):
            if cursor.first_loss and not cursor.has_losses:
                return None  # only now does it show whether this is another run
            cursor.first_loss, cursor.has_losses = cursor.first_loss or first, True
        cursor.save = save
        self.saves.judge(save, loaded.state if loaded else None, None)
        return seen

    def start_over(self) -> Observation:
        cursor, files = self.cursor, self.files
        scan = self._scan(LogCursor())
        candidates = [file for file in files.states if files.as_of in (None, file.path)]
        loaded, merged, verdict = None, None, None
        while loaded := self.saves.newest(candidates, candidates):
            if not (scan and self.log):
                break
            merged = merge(loaded.rows, scan.records, loaded.save.step)
            verdict = _outdated(loaded.save, scan.tail, self.log, merged, 0)
            if verdict is not Outdated.SAVE:
                break
            candidates.remove(loaded.file)
        seen = Observation(rewind=Rewind.EVERYTHING, rows=loaded.rows if loaded else [])
        cursor.save, cursor.log = loaded.save if loaded else None, None
        if scan and self.log:
            cursor.log = Following(_name(self.log), self.log.stamp, scan.tail, LogCursor())
            if loaded and verdict is Outdated.LOG:
                cursor.log.dismissed = True
            else:
                _adopt(
                    cursor.log, merged if loaded and merged else merge([], scan.records, 0), seen
                )
        self._recognise(seen)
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
        if loaded and before and not (loaded.continues and loaded.save.step >= before.step):
            still_there = any(key_of(file) == before.key for file in states)
            if still_there and loaded.save.written_at < before.written_at:
                return None  # an old checkpoint was put back
        return loaded

    def _with_log(self, rows: list[Row] | None, save: Save | None) -> Observation | None:
        """`rows` is None unless a checkpoint has moved the history on."""
        following, before, log = self.cursor.log, self.cursor.save, self.log
        seen = Observation(rows=rows or [])
        if following is None:
            return None if self._scan(LogCursor()) else seen
        if log is None or _name(log) != following.name:
            return None
        if following.dismissed:
            overtaken = before and save and before.step < following.tail.step <= save.step
            return None if log.stamp != following.stamp or overtaken else seen
        restarted = False
        if log.stamp != following.stamp:
            scan = self._scan(following.tail)
            if scan is None:
                return seen if rows is None else None
            if _changes_the_past(scan, before, following):
                return None
            following.stamp, following.tail = log.stamp, scan.tail
            restarted = scan.cut is not None
            seen.live_rows = [record.row for record in scan.records]
        if rows is None and not restarted:
            following.has_live_rows = following.has_live_rows or bool(seen.live_rows)
            return seen
        scan = self._scan(following.merged_until, following.tail.offset)
        if scan is None:
            return None
        merged = merge(seen.rows, scan.records, save.step if save else 0)
        if save and rows is not None:
            verdict = _outdated(save, following.tail, log, merged, following.agreeing_launch)
            if verdict or merged.conflicting:
                return None
        if save and before and save.step == before.step:
            merged.awaited = sorted({*merged.awaited, *following.awaited})
        seen.rewind = Rewind.LIVE_ROWS if following.has_live_rows else Rewind.NOTHING
        _adopt(following, merged, seen)
        return seen

    def _scan(self, tail: LogCursor, until: int | None = None) -> Scan | None:
        if self.log is None:
            return None
        try:
            return Scan(self.log.path, tail, until=until, any_rows=bool(self.files.as_of))
        except (BadFile, OSError) as error:
            if os.path.lexists(self.log.path):
                self.log_fault = reason_of(error)
        return None

    def _recognise(self, seen: Observation) -> None:
        """Tell a rewritten history of the same run from another run."""
        cursor, first = self.cursor, _first_loss(seen)
        cursor.has_losses = first is not None
        if first is None:
            return
        if cursor.first_loss:
            if cursor.save is None and cursor.log and cursor.log.tail.resumed_from:
                return  # a log that joins a run midway does not show how it began
            step, loss = cursor.first_loss
            seen.new_run = not any(
                row.step == step and row.loss is not None and same_loss(row.loss, loss)
                for rows in (seen.rows, seen.live_rows)
                for row in rows
            )
        cursor.first_loss = first


def _name(log: File) -> str:
    return printable(os.path.basename(log.path))


def _freshness(log: File) -> float:
    return log.written_at + (_CALLBACK_LEAD_SECONDS if log.path.endswith(CALLBACK_LOG) else 0)


def _first_loss(seen: Observation) -> tuple[int, float] | None:
    rows = (row for rows in (seen.rows, seen.live_rows) for row in rows)
    return next(((row.step, row.loss) for row in rows if row.loss is not None), None)


def _changes_the_past(scan: Scan, save: Save | None, following: Following) -> bool:
    """Whether new lines go back before the checkpoint, or add to rows that it already gave."""
    if save is None:
        return scan.cut is not None and following.has_live_rows
    if scan.cut is not None and scan.cut < save.step:
        return True
    return any(
        record.row.step < save.step
        or (record.row.step == save.step and kind(record.row) in following.awaited)
        for record in scan.records
    )


def _outdated(
    save: Save, tail: LogCursor, log: File, merged: Merged, agreed: int
) -> Outdated | None:
    agrees = tail.launch in (*merged.agreeing, agreed)
    conflicts = tail.launch in merged.conflicting
    return outdated(save, tail, log.written_at, agrees=agrees, conflicts=conflicts)


def _adopt(following: Following, merged: Merged, seen: Observation) -> None:
    seen.rows, seen.live_rows = merged.rows, merged.live_rows
    following.merged_until = merged.merged_until or following.merged_until
    following.has_live_rows, following.awaited = bool(merged.live_rows), merged.awaited
    following.agreeing_launch = max([following.agreeing_launch, *merged.agreeing])
