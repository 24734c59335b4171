"""What a run's leading log adds to how the run stands."""

import os

from msgspec.structs import astuple

from watcher.files.run_files import UNNUMBERED, RunFiles
from watcher.history.current_files import is_abandoned
from watcher.history.cursor import Cursor
from watcher.history.run_logs import RunLogs
from watcher.logs.base import Log
from watcher.logs.cursor import LogCursor
from watcher.logs.formats import RUN_NAMES
from watcher.model.snapshot import Checkpoint, SaveSchedule, Snapshot
from watcher.model.text import printable

NO_END_MARK = "its log has no line that marks an end"
_NEARLY_ALL = 0.9  # Trainer's last epoch falls short where batches do not fill a step


def add_progress(seen: Snapshot, tail: LogCursor, cursor: Cursor) -> None:
    seen.step, seen.max_steps = max(seen.step, tail.step), tail.max_steps or seen.max_steps
    if not seen.max_steps and tail.epochs and tail.epoch and 0 < tail.epoch <= tail.epochs:
        # The epoch is that of the last training row, which may be well before the end.
        is_done = (
            tail.ended and tail.epoch * tail.step >= _NEARLY_ALL * tail.epochs * tail.loss_step
        )
        estimate = min(2.0**62, tail.loss_step * tail.epochs / tail.epoch)
        seen.max_steps = tail.step if is_done else max(tail.step + 1, round(estimate))
    seen.live_log, seen.process, seen.failure = True, tail.process, tail.failure
    for schedule in filter(None, (each.tail.schedule for each in cursor.logs)):
        pairs = zip(astuple(seen.schedule), astuple(schedule), strict=True)
        seen.schedule = SaveSchedule(*(own or logged for own, logged in pairs))


def unclear_end(tail: LogCursor) -> str | None:
    """Return why the log would not show that its run has finished, if it might have."""
    if tail.marks_end or (tail.by_trainer and tail.loss_key):
        return None
    if tail.max_steps and tail.step + tail.gap < tail.max_steps:
        return None
    return NO_END_MARK


def saves_without_state(
    files: RunFiles, tail: LogCursor | None, logged_at: float
) -> list[Checkpoint]:
    """Return another trainer's checkpoints, less those of an abandoned attempt."""
    found = [
        Checkpoint(file.path, file.number, file.written_at)
        if file.number != UNNUMBERED
        else Checkpoint(file.path, tail.step if tail else 0, file.written_at, is_step_exact=False)
        for file in files.other_checkpoints
    ]
    if tail is None:
        return found
    if not (tail.by_trainer or files.states):
        # Nothing marks these as complete but that the run went on.
        found += [
            Checkpoint(folder.path, folder.number, folder.written_at)
            for folder in files.unfinished
            if not folder.empty
            and not os.path.basename(folder.path).startswith("tmp-")
            and (tail.ended or (tail.step > folder.number and logged_at >= folder.written_at))
        ]
    return [each for each in found if not is_abandoned(each, tail, logged_at)]


def add_problems(seen: Snapshot, files: RunFiles, cursor: Cursor, logs: RunLogs) -> None:
    """Make the leading log's fault the run's problem, and the others' faults notes."""
    lead, faults = logs.lead, {name: why for name, why in logs.faults.items() if why}
    seen.notes += [f"skipped {name}: {why}" for name, why in faults.items() if name != lead.name]
    if why := faults.get(lead.name) or _why_useless(seen, files, cursor, logs):
        seen.problem = seen.problem or f"{lead.file.path}: {why}"


def _why_useless(seen: Snapshot, files: RunFiles, cursor: Cursor, logs: RunLogs) -> str | None:
    """Return why the log is of no use, if the run depends on it. Lesser oddities become notes."""
    log, tail, alone = logs.lead, cursor.logs[0].tail, not files.states and cursor.save is None
    for each in cursor.logs:
        if each.tail.damaged and each.tail.launch and not cursor.logs_outdated:
            parts = "line(s)" if logs.by_name[each.name].format.is_text else "record(s)"
            seen.notes.append(f"skipped {each.tail.damaged} damaged {parts} of {each.name}")
    if cursor.logs_outdated:
        why = "an earlier run left" if tail.by_trainer else "does not match the checkpoints"
        seen.notes.append(f"ignored {log.name}, which {why}")
    elif tail.refusal:
        return tail.refusal
    elif alone and tail.keys and not tail.loss_key:
        seen.no_loss = _no_loss(log, tail)
        seen.notes.append(seen.no_loss)
    elif tail.launch:
        wanted = dict(files.keys).get("loss", tail.loss_key)
        if tail.loss_key and wanted != tail.loss_key:
            seen.notes.append(f"{log.name} has no {printable(wanted)}, so {tail.loss_key} is used")
    elif log.format.is_fallback and not files.as_of:
        return None  # the job has printed no loss yet
    elif tail.foreign and not files.as_of:
        seen.notes.append(f"ignored {log.name}, which is not a training log of a known kind")
    elif alone and (files.as_of or tail.damaged or os.path.basename(log.name) in RUN_NAMES):
        # Logs of other names may stay empty for minutes, while their writer fills a buffer.
        size = log.file.stamp[1]
        return "holds no complete row of a training log" if size else "the file is empty"
    return None


def _no_loss(log: Log, tail: LogCursor) -> str:
    likely = [key for key in tail.keys if "loss" in key.lower()]
    example = f'"{likely[0]}"' if likely else "NAME"
    step = "" if tail.launch else ", step: NAME"
    return (
        f"no training loss is known among the keys of {log.name} ({', '.join(tail.keys)});"
        f" name it with `keys: {{loss: {example}{step}}}` under this path in `watch`"
    )
