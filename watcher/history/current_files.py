"""Decides which of a run's logs and checkpoints tell its present history.

A folder keeps the files of earlier launches too. This only sorts the files; what a change in them
means for the run is decided in `engine/change.py`.
"""

from collections.abc import Mapping, Sequence
from enum import Enum
from itertools import chain

from watcher.files.run_files import File, Unfinished
from watcher.frameworks.trainer.saves import CLOSE_SECONDS, Loaded, Save, key_of, same_loss
from watcher.history.cursor import Cursor, RowBatch
from watcher.history.merge import Merged, kind
from watcher.logs.base import LEFT_BEHIND_SECONDS, Log
from watcher.logs.cursor import LogCursor
from watcher.logs.parser import Parser
from watcher.model.snapshot import Checkpoint, Ending

# A log that agrees with a checkpoint and runs ahead of it, yet is this much older, is from an
# earlier run with the same seed.
_RERUN_SECONDS = 600.0


class Outdated(Enum):
    SAVE = "the checkpoint is from an attempt that the log has replaced"
    LOG = "the log is from an earlier run"


def takes_over(before: LogCursor, read: Parser, lead: LogCursor, ahead_by: float) -> bool:
    """Return whether the new lines of a log that does not lead may be of another launch."""
    if read.cut is not None and before.launch and read.cut < before.step:
        return True
    if read.cursor.loss_key and not before.loss_key:
        return True
    return read.cursor.loss_step > lead.step and ahead_by > LEFT_BEHIND_SECONDS


def predates(lead: LogCursor, ahead_by: float) -> bool:
    """Return whether a file this much newer than the leading log is from before its launch."""
    return lead.elapsed is not None and ahead_by < -lead.elapsed - CLOSE_SECONDS


def logs_are_back(
    cursor: Cursor, read: Parser | None, logs: Mapping[str, Log], save: Save | None
) -> bool:
    """Return whether logs that were outdated may now be of the present history."""
    tail, before = cursor.logs[0].tail, cursor.save
    if read and (tail.by_trainer or read.cut is not None):
        return True
    overtaken = tail.by_trainer and before and save and before.step < tail.step <= save.step
    return bool(overtaken) or any(logs[o.name].file.stamp != o.stamp for o in cursor.logs[1:])


def extends(loaded: Loaded, before: Save) -> bool:
    return loaded.continues and loaded.save.step >= before.step


def is_put_back(loaded: Loaded, before: Save, states: Sequence[File]) -> bool:
    """Return whether this is only an old checkpoint that has reappeared beside the present one."""
    if extends(loaded, before) or loaded.save.written_at >= before.written_at:
        return False
    return any(key_of(file) == before.key for file in states)


def is_abandoned(saved: Checkpoint, tail: LogCursor, logged_at: float) -> bool:
    """Return whether a checkpoint with no state file is of steps that a later launch does again."""
    if saved.step > tail.step + max(1, tail.gap) and saved.written_at <= logged_at:
        return True
    from_start = tail.launch == 1 and tail.resumed_from == 0  # so an older one is another run's
    is_redone = from_start or (tail.launch > 1 and saved.step > tail.joined_at + 1)
    return is_redone and predates(tail, saved.written_at - logged_at)


def changes_the_past(read: Parser, cursor: Cursor) -> bool:
    """Return whether new lines go back before the checkpoint, or add to rows that it gave."""
    save = cursor.save
    if save is None:
        return read.cut is not None and cursor.has_live_rows
    if read.cut is not None and read.cut < save.step:
        return True
    return any(
        record.row.step < save.step
        or (record.row.step == save.step and kind(record.row) in cursor.awaited)
        for record in read.records
    )


def outdated(
    save: Save, tail: LogCursor, logged_at: float, merged: Merged, agreed: int = 0
) -> Outdated | None:
    """Return which of the checkpoint and the log, if either, the other has left behind."""
    agrees = tail.launch in (*merged.agreeing, agreed)
    log_is_newer = logged_at > save.written_at or (logged_at == save.written_at and tail.launch > 1)
    if tail.launch in merged.conflicting:
        # A script's own log may hold another loss than Trainer's, which says nothing of a resume.
        return Outdated.SAVE if log_is_newer and tail.by_trainer else Outdated.LOG
    if log_is_newer:
        # Both times are the file system's, so the training host's clock may be off.
        launched_later = tail.elapsed is not None and logged_at - tail.elapsed > save.written_at
        behind = tail.step < (save.loss_step if agrees else save.step)
        if behind and (launched_later or tail.reached > tail.step) and (agrees or tail.by_trainer):
            return Outdated.SAVE
    elif tail.step > save.step:
        allowed = _RERUN_SECONDS if agrees and not tail.ended else CLOSE_SECONDS
        if save.written_at - logged_at > allowed:
            return Outdated.LOG
    return None


def current_tail(cursor: Cursor) -> LogCursor | None:
    """Return the leading log's cursor, or `None` if the run has gone on without that log."""
    if not cursor.logs or cursor.logs_outdated:
        return None
    tail, save = cursor.logs[0].tail, cursor.save
    if not tail.launch or tail.refusal or (save and not (tail.by_trainer or tail.loss_key)):
        return None
    if save and tail.step < (save.step if tail.ended else save.loss_step):
        return None
    return tail


def saved_ending(save: Save, tail: LogCursor | None, saving: Unfinished | None) -> Ending | None:
    """Return the ending in the checkpoint, unless it is only that of an earlier launch."""
    saves_again = saving and saving.number != save.step
    resumed = tail and tail.resumed_from is not None and tail.resumed_from >= save.step
    return None if saves_again or resumed or (tail and tail.step > save.step) else save.ending


def note_first_loss(cursor: Cursor, batch: RowBatch) -> bool:
    """Remember the first loss. Return False if it may be another run's, so all must be read."""
    if first := _first_loss(batch):
        if cursor.first_loss and not cursor.has_losses:
            return False
        cursor.first_loss, cursor.has_losses = cursor.first_loss or first, True
    return True


def is_new_run(cursor: Cursor, batch: RowBatch) -> bool:
    """Return whether a history that was read anew is another run's, going by its first loss."""
    first, earlier = _first_loss(batch), cursor.first_loss
    cursor.has_losses = first is not None
    # A log that joins a run midway does not show how it began.
    midway = cursor.save is None and cursor.logs and cursor.logs[0].tail.resumed_from
    if first is None or (earlier and midway):
        return False
    cursor.first_loss = first
    return earlier is not None and not any(
        row.step == earlier[0] and row.loss is not None and same_loss(row.loss, earlier[1])
        for row in chain(batch.rows, batch.live_rows)
    )


def _first_loss(batch: RowBatch) -> tuple[int, float] | None:
    rows = chain(batch.rows, batch.live_rows)
    return next(((row.step, row.loss) for row in rows if row.loss is not None), None)
