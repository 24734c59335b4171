"""Turns a run's files into what is new since the last look."""

import os

from msgspec import Struct

from watcher.model.observation import Checkpoint, Ending, Observation, Rewind
from watcher.sources.dialects import Translator, is_summary
from watcher.sources.errors import BadFile, cause
from watcher.sources.snapshot import RunFiles
from watcher.sources.state_file import Fingerprint, open_state
from watcher.sources.steps import Cadence, Trail
from watcher.sources.values import whole


class Cursor(Struct):
    fingerprint: Fingerprint | None = None


def read_run(files: RunFiles, cursor: Cursor | None) -> tuple[Observation, Cursor]:
    seen = Observation(activity_at=files.activity_at)
    newest = max((file.written_at for file in files.states), default=0.0)
    states = [file for file in files.states if files.as_of in (None, file.path)]
    states.sort(key=lambda file: (newest - file.written_at < 0.1 and file.number, file.stamp))
    for file in reversed(states):
        try:
            state = open_state(file.path)
            known = cursor and cursor.fingerprint
            known = known if known and state.continues(known) else None
            entries = state.entries(known.length if known else 0)
            seen.rows = Translator(Trail(), Cadence.of(state.header)).rows(entries)
        except (BadFile, OSError) as error:
            seen.problem = seen.problem or f"{file.path}: {cause(error)}"
            continue
        seen.rewind = Rewind.NOTHING if known else Rewind.EVERYTHING
        last = seen.rows[-1:]
        seen.step = whole(state.header.get("global_step")) or (last[0].step if last else 0)
        seen.max_steps = whole(state.header.get("max_steps")) or None
        if seen.step >= (seen.max_steps or seen.step + 1) or (last and is_summary(last[0].values)):
            seen.ending = Ending.FINISHED
        seen.progress_at = file.written_at
        seen.checkpoints = [
            Checkpoint(os.path.dirname(each.path), each.number, each.written_at)
            for each in sorted(files.states, key=lambda each: each.number)
            if each.number <= seen.step
        ]
        return seen, Cursor(state.fingerprint)
    return seen, cursor or Cursor()
