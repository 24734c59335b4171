"""Foresees that Slurm's time limit will end a run long after its last save."""

from watcher.model.incident import Fault, Severity
from watcher.model.job import SlurmJob
from watcher.model.snapshot import Snapshot
from watcher.model.text import duration
from watcher.rules.stall import RULE
from watcher.rules.stall_timer import ProgressTimer

# Much work is half an hour, or half of a short job's time.
_MUCH_WORK, _LEAST_WORK = 1800.0, 300.0
# The speed is trusted once it spans ten minutes, or a tenth of a short job's time.
_ENOUGH_SPAN, _ENOUGH_SHARE = 600.0, 0.1


def foresee(seen: Snapshot, job: SlurmJob, timer: ProgressTimer) -> Fault | None:
    at, limit = seen.progress_at, job.time_limit
    if not (job.state == "RUNNING" and job.started_at and job.ends_at and limit):
        return None
    if not (at and seen.max_steps) or at < job.started_at:
        return None
    if timer.first_in_job is None or not (
        timer.first_in_job[1] >= job.started_at and timer.first_in_job[0] <= seen.step
    ):
        saves = [(c.step, c.written_at) for c in seen.checkpoints if c.written_at > job.started_at]
        timer.first_in_job = min([*saves, (seen.step, at)])
    steps, span = seen.step - timer.first_in_job[0], at - timer.first_in_job[1]
    if steps <= 0 or span < min(_ENOUGH_SPAN, _ENOUGH_SHARE * limit):
        return None

    reached = seen.step + int(max(0.0, job.ends_at - at) * steps / span)
    saved = _last_save_by(reached, seen)
    if reached >= seen.max_steps or saved is None:
        return None
    lost = (reached - saved) * span / steps
    if lost < max(_LEAST_WORK, min(_MUCH_WORK, limit / 2)):
        return None
    since = f"since the save at step {saved}" if saved else "that nothing has saved"
    return Fault(
        rule=RULE.name,
        severity=Severity.WARNING,
        headline="will hit its time limit",
        message=f"At this speed, Slurm job {job.id} reaches its limit of {duration(limit)} near"
        f" step {reached} of {seen.max_steps}, and loses {duration(lost)} of work {since}.",
        advice="Ask an administrator for more time. For the next job, save more often, or set"
        " enable_jit_checkpoint=True and submit with --signal=TERM@120.",
    )


def _last_save_by(step: int, seen: Snapshot) -> int | None:
    """Return the last save up to a step, or `None` if the files do not show when the run saves."""
    saves = sorted({each.step for each in seen.checkpoints})
    latest, schedule = max(saves, default=0), seen.schedule
    if schedule.save_strategy == "no":
        return latest
    if schedule.save_strategy == "steps" and schedule.save_steps:
        return max(latest, step // schedule.save_steps * schedule.save_steps)
    if schedule.save_strategy == "best" or len(saves) < 2:
        return None
    every = saves[-1] - saves[-2]
    return latest + (step - latest) // every * every
