"""Judges the portions of a long read apart from the run, so that no fault that a later portion
takes back is ever told."""

from watcher.history.history import History
from watcher.model.observation import Observation, Rewind
from watcher.rules.base import Context


class Backlog:
    def __init__(self) -> None:
        self.history = History()
        self.saved = b""  # the same, packed, as of the newest checkpoint

    def add(self, portion: Observation, context: Context) -> None:
        context.max_steps = portion.max_steps
        if portion.rewind is Rewind.EVERYTHING:
            self.history, self.saved = History(), b""
        if portion.rows:
            self.history.feed(portion.rows, context)
            self.saved = self.history.packed()
        if portion.live_rows:
            self.history.feed(portion.live_rows, context)
