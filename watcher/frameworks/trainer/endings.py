"""Tells whether a run of Trainer has ended, and how."""

import os
import re
import time
from collections.abc import Mapping
from typing import Any

from watcher.files.content import bytes_or_empty, names_in, parse_object, read_bytes, status_of
from watcher.files.errors import BadFile
from watcher.files.names import RESULTS
from watcher.files.run_files import File, RunFiles, modified_at
from watcher.files.values import number, whole
from watcher.frameworks.trainer.arguments import arguments_in
from watcher.model.snapshot import Ending, SaveSchedule, Snapshot

ONLY_BEST = "it saves only when its evaluation improves, so its end writes no checkpoint"
TRIAL = "a hyperparameter trial that is pruned writes nothing more"
_MAY_STOP_EARLY = "early stopping could have ended it before its next save"
_WEIGHTS_BESIDE = "weights appeared in its folder after the last save, as at an end"
_SMALL_FILE = 1 << 20
_COMPARED_BYTES = 65536
# Weights that follow a save this closely may be a copy of it.
_COPY_SECONDS, _COPY_BYTES_PER_SECOND = 5.0, 20e6
_TRACEBACK_SECONDS = 5.0
_TRIAL_FOLDER = re.compile(r"(.*?)([0-9]{1,9})")
_TRIAL_SECONDS = 30.0


def after_return(step: int, max_steps: int | None) -> Ending:
    return Ending.STOPPED_EARLY if max_steps and step < max_steps else Ending.FINISHED


def ending_of_state(
    header: Mapping[str, Any], step: int, max_steps: int | None, *, returned: bool
) -> Ending | None:
    if returned or (max_steps and step >= max_steps):
        return after_return(step, max_steps)
    callbacks = header.get("stateful_callbacks")
    if _dig(callbacks, "TrainerControl", "args", "should_training_stop") not in (True, "true"):
        return None
    if any(counter >= patience for counter, patience in _stoppers(header)):
        return Ending.STOPPED_EARLY
    return Ending.INTERRUPTED


def why_end_may_not_show(
    header: Mapping[str, Any], step: int, schedule: SaveSchedule
) -> str | None:
    """Say why the run may end without a save. Any other saves at its last step."""
    if header.get("is_hyper_param_search") is True:
        return TRIAL
    every = schedule.save_steps or 1
    on_cadence = step % every == 0 or (number(header.get("epoch")) or 0) % 1 == 0
    is_best = str(header.get("best_model_checkpoint")).endswith(f"checkpoint-{step}")
    if schedule.save_strategy == "best" or (is_best and not (on_cadence or schedule.save_strategy)):
        return ONLY_BEST
    evals_between = (every - 1) // (whole(header.get("eval_steps")) or every)
    if any(counter + evals_between >= patience for counter, patience in _stoppers(header)):
        return _MAY_STOP_EARLY
    return None


def _stoppers(header: Mapping[str, Any]) -> list[tuple[float, float]]:
    """List the counter and the patience of each EarlyStoppingCallback."""
    found = _dig(header, "stateful_callbacks", "EarlyStoppingCallback")
    return [
        (counter, patience)
        for each in (found if isinstance(found, list) else [found])
        if (patience := number(_dig(each, "args", "early_stopping_patience"))) is not None
        and (counter := number(_dig(each, "attributes", "early_stopping_patience_counter")))
        is not None
    ]


def add_hinted_ending(seen: Snapshot, files: RunFiles, last_epoch: float | None) -> None:
    """Set the ending that results or weights show, if they came after the last progress."""
    after = seen.progress_at or 0.0
    newer = [file for file in files.results if file.written_at > after]
    found = [_training_results(file) for file in newer if file.path.endswith(RESULTS)]
    results = [each for each in found if each is not None]
    epochs = [number(each.get("epoch")) or 0 for each in results]
    newer = [file for file in newer if not file.path.endswith(RESULTS)]
    if last_epoch and any(epoch >= last_epoch * 0.995 for epoch in epochs):
        seen.ending = Ending.FINISHED
    elif results:
        seen.ending = Ending.STOPPED_EARLY
    # Pushing to the Hub copies the weights into the run folder after every checkpoint.
    elif newer and arguments_in(files.run).get("push_to_hub") is not True:
        is_copy = all(_may_be_a_copy(file, seen, after) for file in newer)
        if not (is_copy or _may_have_crashed(seen, files)):
            only_best = seen.end_unclear == ONLY_BEST
            seen.ending = Ending.FINISHED if only_best else Ending.STOPPED_EARLY
        seen.end_unclear = seen.end_unclear or _WEIGHTS_BESIDE
    if seen.end_unclear == TRIAL and not seen.ending:
        if _next_trial_began(files.run, after):
            seen.ending = Ending.STOPPED_EARLY
        elif seen.look_again_in is None:  # this run's own files will not change
            seen.look_again_in = max(_TRIAL_SECONDS, (time.time() - after) / 4)


def _training_results(file: File) -> dict[str, Any] | None:
    """Return the results, unless they are an evaluation's, which can be written at any time."""
    results = parse_object(bytes_or_empty(file.path, count=_SMALL_FILE))
    if results is None:  # half written, so only its name can tell
        return {} if file.path.endswith("train_results.json") else None
    kinds = {name.partition("_")[0] for name in results}
    return results if "train" in kinds or kinds.isdisjoint(("eval", "test", "predict")) else None


def _may_have_crashed(seen: Snapshot, files: RunFiles) -> bool:
    """Return whether the weights may be from a `finally`, saved just before a traceback."""
    from watcher.jobs.evidence import in_files  # every command loads this module, and few ask
    from watcher.jobs.state import job_state

    now = time.time()
    evidence = in_files(files.run, seen, files.job_logs, now)
    job = job_state(evidence)
    if job.over and job.failure:
        return True
    wait = max(file.written_at for file in files.results) + _TRACEBACK_SECONDS - now
    if evidence.output and 0 < wait <= _TRACEBACK_SECONDS:
        seen.look_again_in = wait
        return True
    return False


def _may_be_a_copy(file: File, seen: Snapshot, saved_at: float) -> bool:
    """Return whether the weights may be a copy of the last save's, as many scripts make."""
    size = file.stamp[1]
    is_soon = file.written_at - saved_at <= _COPY_SECONDS + size / _COPY_BYTES_PER_SECOND
    # A run that ends by loading its best checkpoint also writes the same bytes, but later.
    if not seen.checkpoints or (not is_soon and seen.best_step == seen.checkpoints[-1].step):
        return is_soon
    original = os.path.join(seen.checkpoints[-1].path, os.path.basename(file.path))
    try:  # only as far as the copy has come
        return all(
            read_bytes(original, at, len(piece)) == piece
            for at in (size // 2, max(0, size - _COMPARED_BYTES))
            for piece in [read_bytes(file.path, at, _COMPARED_BYTES)]
        )
    except (BadFile, OSError):
        return is_soon


def _next_trial_began(run: str, after: float) -> bool:
    """Return whether the trial with the next number began after this one's last save."""
    if not (match := _TRIAL_FOLDER.fullmatch(run)):
        return False
    following = f"{match[1]}{int(match[2]) + 1}"
    statuses = [status_of(f"{following}/{name}") for name in names_in(following)]
    return min((modified_at(each) for each in statuses if each), default=0.0) > after


def _dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
