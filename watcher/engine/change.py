"""Compares two snapshots of a run: the one place that says whether it moved on or resumed."""

from enum import Enum

from msgspec import Struct

from watcher.model.snapshot import Ending, Process, Revision, Snapshot


class Move(Enum):
    NOTHING = "nothing"  # files may have been touched, deleted or half written
    ADVANCED = "advanced"
    RESUMED = "resumed"  # steps that were done are being done again
    NEW_RUN = "new run"


class Change(Struct, frozen=True, kw_only=True):
    move: Move
    judged_again: bool  # the same rows were read anew, after an upgrade or a change of rules
    has_rows: bool  # rows were read, whether new or not
    rewritten: bool  # incidents that the new history lacks never happened
    relaunched: bool  # the same run, in another process
    why: str  # an incident that is gone from the history was dropped

    @property
    def moved(self) -> bool:
        return self.move is not Move.NOTHING

    @property
    def starts_over(self) -> bool:
        """Whether what was measured of the run so far no longer applies."""
        return self.move in (Move.RESUMED, Move.NEW_RUN)


class HighWaterMark(Struct):
    """How far the present history has come, even if the files that showed it are gone."""

    step: int = 0
    written_at: float = 0.0
    ending: Ending | None = None
    process: Process | None = None
    is_printed: bool = False
    returned: bool = False  # the folder was gone, and has not been seen whole since it came back
    outran_an_end: bool = False  # it went on after its files had suggested an end

    def as_snapshot(self) -> Snapshot:
        """Return a stand-in for the latest snapshot, where that was lost with the cache."""
        return Snapshot(
            revision=Revision(cache=-1),
            step=self.step,
            progress_at=self.written_at or None,
            ending=self.ending,
            process=self.process,
            live_log=self.process is not None,
        )

    def follow(self, before: Snapshot, found: Snapshot) -> Change:
        """Move the mark on to `found`, and return how the run has changed since `before`."""
        old, new = before.revision, found.revision
        judged_again = bool(old.cache) and old.cache != new.cache
        old = old if old.cache == new.cache else Revision()
        has_rows, rewritten = new.additions > old.additions, new.rewrites > old.rewrites
        if self.is_printed and not found.is_printed and found.step:
            # A structured log has taken over. Its rows are the same run's, though they may lag.
            move, rewritten = Move.ADVANCED, False
        elif new.runs > old.runs:
            move = Move.NEW_RUN
        else:
            move = self._classify(before, found, has_rows and not judged_again, rewritten)

        self.is_printed = found.is_printed if found.step else self.is_printed
        is_whole = found.step and not found.problem and (found.checkpoints or found.live_log)
        self.returned = self.returned and move is Move.NOTHING and not is_whole
        if move is not Move.NOTHING:
            self.step, self.written_at = found.step, found.progress_at or 0.0
        starts_over = move in (Move.RESUMED, Move.NEW_RUN)
        other_process = before.process is not None and found.process not in (None, before.process)
        return Change(
            move=move,
            judged_again=judged_again,
            has_rows=has_rows,
            rewritten=starts_over or (rewritten and not judged_again),
            relaunched=other_process or move is Move.RESUMED,
            why=_why(move, found.step, judged_again, rewritten),
        )

    def _classify(self, before: Snapshot, found: Snapshot, has_news: bool, rewritten: bool) -> Move:
        if found.step > self.step:
            return Move.ADVANCED
        # A read can find a relaunch's first line though its stamp is from just before that.
        if found.step < self.step and _is_later_launch(found.process, self.process):
            return Move.RESUMED
        stepping = has_news and found.step > before.step  # even if the file clock was set back
        if (found.progress_at or 0.0) <= self.written_at and not stepping:
            return Move.NOTHING
        if found.step < self.step:
            return Move.RESUMED if has_news or found.step != before.step else Move.NOTHING
        saved_anew = has_news and rewritten and not found.live_log
        if saved_anew or (self.returned and not found.problem):
            return Move.RESUMED
        beating = found.process is not None and (found.saving or not found.problem)
        return Move.ADVANCED if has_news or beating else Move.NOTHING


def _is_later_launch(found: Process | None, known: Process | None) -> bool:
    if not (found and known) or found.launch == known.launch:
        return False
    return found.started_at is None or found.started_at >= (known.started_at or 0.0)


def is_same_run(before: Snapshot, found: Snapshot) -> bool:
    """Return whether a folder with another name holds the run that `before` was taken of.

    Inodes are reused, so the contents must agree. The run may have moved on meanwhile.
    """
    if before.process and found.process:
        return before.process.launch == found.process.launch
    if found.step < before.step:
        return False
    saves = {(each.step, each.written_at) for each in before.checkpoints}
    if any((each.step, each.written_at) in saves for each in found.checkpoints):
        return True
    if found.step == before.step:  # a rerun with the same seed has the same rows, but later
        return before.progress_at == found.progress_at
    first_loss = before.judgement.first_loss
    return first_loss is not None and first_loss == found.judgement.first_loss


def _why(move: Move, step: int, judged_again: bool, rewritten: bool) -> str:
    if move is Move.NEW_RUN:
        return "the folder now holds a new run"
    if judged_again and move is not Move.RESUMED:
        return "the rules were changed"
    if move is Move.RESUMED or rewritten:
        return f"the run was resumed from an earlier point and is now at step {step}"
    return "the checkpoint's fuller rows do not show it"
