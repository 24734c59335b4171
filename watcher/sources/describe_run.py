"""Fills in how a run stands now: its step, its ending, its signs of life and its problems."""

from watcher.model.observation import STATE_FILE, Ending, Observation
from watcher.sources.cursor import Cursor
from watcher.sources.folders.snapshot import File, RunFiles, Unfinished
from watcher.sources.logs.callback_log import CALLBACK_FORMAT
from watcher.sources.logs.cursor import LogCursor
from watcher.sources.logs.tailer import Log
from watcher.sources.relaunch import current_tail, trained_on
from watcher.sources.trainer.endings import add_hinted_ending, after_return
from watcher.sources.trainer.saves import CLOSE_SECONDS, Save, Saves


def describe(
    seen: Observation,
    files: RunFiles,
    cursor: Cursor,
    saves: Saves,
    logs: dict[str, Log],
    log_faults: dict[str, str],
) -> None:
    save, tail = cursor.save, current_tail(cursor)
    lead = cursor.logs[0].name if cursor.logs else ""
    log = logs[lead].file if lead else None
    times = [file.written_at for file in files.states if files.as_of in (None, file.path)]
    if save:
        times.append(save.written_at)
        seen.step, seen.max_steps = save.step, save.max_steps
        seen.notes = [save.note] if save.note else []
        seen.schedule, seen.best_step = save.schedule, save.best_step
    saved_at = max(times, default=0.0)
    if tail and log:
        times.append(log.written_at)
        saved_at = max(saved_at, log.written_at - tail.elapsed if tail.elapsed is not None else 0)
        seen.step, seen.max_steps = max(seen.step, tail.step), tail.max_steps or seen.max_steps
        seen.live_log, seen.process, seen.failure = True, tail.process, tail.failure
    seen.checkpoints = saves.checkpoints()
    best = [each.path for each in seen.checkpoints if save and each.step == save.best_step]
    seen.best_checkpoint = best[-1] if best else None

    for file, fault in saves.faults():
        if _is_newest(file, save):
            seen.problem = seen.problem or f"{file.path}: {fault}"
        else:
            seen.notes.append(f"skipped {file.path}: {fault}")
    seen.notes += [f"skipped {name}: {why}" for name, why in log_faults.items() if name != lead]
    if log and (fault_of_log := log_faults.get(lead) or _log_trouble(seen, files, cursor, log)):
        seen.problem = seen.problem or f"{log.path}: {fault_of_log}"
        times = times or [log.written_at]
    unfinished = _being_saved(files, saved_at, save)
    if unfinished and not seen.problem:
        seen.problem = f"{unfinished.path}: the checkpoint is incomplete or has no {STATE_FILE}"
        seen.saving = True

    seen.progress_at, seen.activity_at = max(times, default=None), files.activity_at
    relaunched = unfinished and save and unfinished.number != save.step
    seen.ending = _ending(None if relaunched else save, tail)
    if not (seen.ending or seen.problem or seen.process) and seen.progress_at:
        if save and not seen.live_log:
            seen.end_unclear = save.end_unclear
        add_hinted_ending(seen, files, save.last_epoch if save else None)


def _ending(save: Save | None, tail: LogCursor | None) -> Ending | None:
    saved = save.ending if save else None
    if tail is None:
        return saved
    if save and trained_on(save, tail):
        saved = None
    if tail.ended and saved is not Ending.INTERRUPTED:
        return after_return(tail.step, tail.max_steps or (save.max_steps if save else None))
    return saved


def _is_newest(file: File, save: Save | None) -> bool:
    if save is None or file.written_at >= save.written_at:
        return True
    return file.number > save.step and save.written_at - file.written_at < CLOSE_SECONDS


def _being_saved(files: RunFiles, after: float, save: Save | None) -> Unfinished | None:
    # Rotation empties an old checkpoint before it removes the folder.
    step = save.step if save else -1
    newer = [
        folder
        for folder in files.unfinished
        if (folder.written_at >= after and folder.number > step)
        or (folder.written_at > after and not folder.empty)
    ]
    return max(newer, key=lambda folder: folder.written_at, default=None)


def _log_trouble(seen: Observation, files: RunFiles, cursor: Cursor, log: File) -> str | None:
    """Why the log is of no use, if the run depends on it. Lesser oddities become notes."""
    tail, name = cursor.logs[0].tail, cursor.logs[0].name
    if cursor.dismissed:
        seen.notes.append(f"ignored {name}, which an earlier run left")
    elif tail.newer_format:
        return f"written in a format newer than {CALLBACK_FORMAT}; upgrade watcher"
    elif tail.launch:
        if tail.damaged:
            seen.notes.append(f"skipped {tail.damaged} damaged line(s) of {name}")
    elif tail.foreign and not files.as_of:
        seen.notes.append(f"ignored {name}, which is not a training log of a known kind")
    elif not files.states and cursor.save is None:
        return "holds no complete row of a training log" if log.stamp[1] else "the file is empty"
    return None
