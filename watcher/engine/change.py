"""What an observation means for a run: the one place that decides whether it has moved."""

from enum import Enum

from msgspec import Struct

from watcher.model.observation import Observation, Rewind


class Change(Enum):
    NOTHING = "nothing"  # files may have been touched, deleted or half written
    ADVANCED = "advanced"
    RESUMED = "resumed"  # steps that were done are being done again
    NEW_RUN = "new run"


class HighWaterMark(Struct):
    """How far the present history has come, even if the files that showed it are gone."""

    step: int = 0
    written_at: float = 0.0

    def follow(
        self, before: Observation, found: Observation, *, rejudging: bool, returned: bool
    ) -> Change:
        change = self._classify(before, found, rejudging, returned)
        if change is not Change.NOTHING:
            self.step, self.written_at = found.step, found.progress_at or 0.0
        return change

    def _classify(
        self, before: Observation, found: Observation, rejudging: bool, returned: bool
    ) -> Change:
        if found.new_run:
            return Change.NEW_RUN
        if found.step > self.step:
            return Change.ADVANCED
        has_news = bool(found.rows or found.live_rows) and not rejudging
        stepping = has_news and found.step > before.step  # even if the file clock was set back
        if (found.progress_at or 0.0) <= self.written_at and not stepping:
            return Change.NOTHING
        if found.step < self.step:
            return Change.RESUMED if has_news or found.step != before.step else Change.NOTHING
        saved_anew = has_news and found.rewind is Rewind.EVERYTHING and not found.live_log
        if saved_anew or (returned and not found.problem):
            return Change.RESUMED
        beating = found.process is not None and (found.saving or not found.problem)
        return Change.ADVANCED if has_news or beating else Change.NOTHING
