"""Fills in how a run stands now: its step, its ending, its signs of life and its problems."""

import os

from msgspec.structs import replace

from watcher.files.run_files import File, RunFiles, Unfinished
from watcher.frameworks.catalog import TRAINER, identify
from watcher.frameworks.trainer.endings import after_return
from watcher.frameworks.trainer.saves import CLOSE_SECONDS, Save, Saves
from watcher.history import describe_log
from watcher.history.current_files import current_tail, is_abandoned, saved_ending
from watcher.history.cursor import Cursor
from watcher.history.run_logs import RunLogs
from watcher.model.snapshot import STATE_FILE, Checkpoint, Ending, Snapshot


def describe(seen: Snapshot, files: RunFiles, cursor: Cursor, saves: Saves, logs: RunLogs) -> None:
    save, tail = cursor.save, current_tail(cursor)
    logged_at = logs.lead.file.written_at if cursor.logs else 0.0
    times = [file.written_at for file in files.states if files.as_of in (None, file.path)]
    if save:
        times.append(save.written_at)
        seen.step, seen.max_steps = save.step, save.max_steps
        seen.notes = [save.note] if save.note else []
        seen.schedule, seen.best_step = save.schedule, save.best_step
    saved_at = max(times, default=0.0)
    if tail:
        times.append(logged_at - (tail.known_silence or 0.0))
        seen.known_silence, seen.is_printed = tail.known_silence, logs.lead.format.is_fallback
        saved_at = max(saved_at, logged_at - tail.elapsed if tail.elapsed is not None else 0)
        describe_log.add_progress(seen, tail, cursor)
    lead = cursor.logs[0].tail if cursor.logs and not cursor.logs_outdated else None
    framework = identify(files, lead.framework if lead else TRAINER.name)
    seen.framework, seen.general_log = (
        framework.name,
        bool(lead and not (lead.marks_end and logs.lead.format.run_names)),
    )
    seen.checkpoints = saves.checkpoints()
    if tail and not framework.writes_state:  # so no history of their own shows whose they are
        seen.checkpoints = [c for c in seen.checkpoints if not is_abandoned(c, tail, logged_at)]
    if others := describe_log.saves_without_state(files, tail, logged_at):
        seen.checkpoints = sorted([*seen.checkpoints, *others], key=_in_order)
    if ahead := framework.checkpoints_ahead_of_log:
        seen.checkpoints = [replace(each, ahead_of_log=ahead) for each in seen.checkpoints]
    best = [each.path for each in seen.checkpoints if save and each.step == save.best_step]
    seen.best_checkpoint = best[-1] if best else None

    for file, fault in saves.faults():
        if _is_newest(file, save):
            seen.problem = seen.problem or f"{file.path}: {fault}"
        else:
            seen.notes.append(f"skipped {os.path.relpath(file.path, files.run)}: {fault}")
    seen.look_again_in = logs.look_again_in or seen.look_again_in
    if cursor.logs:
        describe_log.add_problems(seen, files, cursor, logs)
        times = times or [logged_at]
    # A log that has yet to show a row says nothing against a checkpoint in Trainer's layout.
    awaits_state = framework.writes_state or tail is None
    unfinished = _being_saved(files, saved_at, save) if awaits_state else None
    if unfinished and not seen.problem:
        seen.problem = f"{unfinished.path}: the checkpoint is incomplete or has no {STATE_FILE}"
        seen.saving = True

    seen.progress_at, seen.activity_at = max(times, default=None), files.activity_at
    seen.ending = saved_ending(save, tail, unfinished) if save else None
    if tail and tail.ended and seen.ending is not Ending.INTERRUPTED:
        seen.ending = after_return(tail.step, seen.max_steps)
    if not (seen.ending or seen.problem or seen.process or seen.failure) and seen.progress_at:
        if save and not (tail and tail.by_trainer):
            seen.end_unclear = save.end_unclear
        elif cursor.logs:
            seen.end_unclear = describe_log.unclear_end(cursor.logs[0].tail)
        framework.add_ending(seen, files, save.last_epoch if save else None)


def _in_order(checkpoint: Checkpoint) -> tuple[int, float]:
    return checkpoint.step, checkpoint.written_at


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
