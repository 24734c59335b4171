"""What an observation means for a run: the one place that says whether it moved or resumed."""

from enum import Enum

from msgspec import Struct

from watcher.model.observation import Observation, Rewind


class Move(Enum):
    NOTHING = "nothing"  # files may have been touched, deleted or half written
    ADVANCED = "advanced"
    RESUMED = "resumed"  # steps that were done are being done again
    NEW_RUN = "new run"


class Change(Struct, frozen=True, kw_only=True):
    move: Move
    moved: bool
    starts_over: bool  # what was measured of the run so far no longer applies
    rewritten: bool  # incidents that the new history lacks never happened
    relaunched: bool  # the same run, in another process
    why: str  # an incident that is gone from the history was dropped


class HighWaterMark(Struct):
    """How far the present history has come, even if the files that showed it are gone."""

    step: int = 0
    written_at: float = 0.0
    returned: bool = False  # the folder was gone, and has not been seen whole since it came back

    def follow(
        self, before: Observation, found: Observation, *, rejudging: bool, returned: bool
    ) -> Change:
        returned = returned or self.returned
        move = self._classify(before, found, rejudging, returned)
        is_whole = found.step and not found.problem and (found.checkpoints or found.live_log)
        self.returned = returned and move is Move.NOTHING and not is_whole
        if move is not Move.NOTHING:
            self.step, self.written_at = found.step, found.progress_at or 0.0
        starts_over = move in (Move.RESUMED, Move.NEW_RUN)
        other_process = before.process is not None and found.process not in (None, before.process)
        return Change(
            move=move,
            moved=move is not Move.NOTHING,
            starts_over=starts_over,
            rewritten=starts_over or (found.rewind is Rewind.EVERYTHING and not rejudging),
            relaunched=other_process or move is Move.RESUMED,
            why=_why(move, found, rejudging),
        )

    def _classify(
        self, before: Observation, found: Observation, rejudging: bool, returned: bool
    ) -> Move:
        if found.new_run:
            return Move.NEW_RUN
        if found.step > self.step:
            return Move.ADVANCED
        has_news = bool(found.rows or found.live_rows) and not rejudging
        stepping = has_news and found.step > before.step  # even if the file clock was set back
        if (found.progress_at or 0.0) <= self.written_at and not stepping:
            return Move.NOTHING
        if found.step < self.step:
            return Move.RESUMED if has_news or found.step != before.step else Move.NOTHING
        saved_anew = has_news and found.rewind is Rewind.EVERYTHING and not found.live_log
        if saved_anew or (returned and not found.problem):
            return Move.RESUMED
        beating = found.process is not None and (found.saving or not found.problem)
        return Move.ADVANCED if has_news or beating else Move.NOTHING


def _why(move: Move, found: Observation, rejudging: bool) -> str:
    if move is Move.NEW_RUN:
        return "the folder now holds a new run"
    if rejudging and move is not Move.RESUMED:
        return "the rules were changed"
    if move is Move.RESUMED or found.rewind is Rewind.EVERYTHING:
        return f"the run was resumed from an earlier point and is now at step {found.step}"
    return "the checkpoint's fuller rows do not show it"
